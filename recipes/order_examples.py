"""Find the order of a prompt's few-shot examples that gives a language model its lowest loss.

python recipes/order_examples.py    # a small demo, into runs/order_examples
python recipes/order_examples.py --dataset_name stanfordnlp/sst2 --dataset_test_split validation --template sst2
python recipes/order_examples.py --dataset_name answers.jsonl --examples mine.jsonl --model_name_or_path org/model
"""

from hf_optim.scripts import launch, parse_recipe
from hf_optim.tasks import OrderArguments, order_examples

ARGUMENTS = (OrderArguments,)


def main(argv: list[str]) -> None:
    (args,) = parse_recipe(argv, "order_examples", ARGUMENTS)

    # For data in another schema, pass `transform=lambda rows: rows.map(...)`. It runs before the template.
    train_dataset, eval_dataset = args.load_splits()

    result = order_examples(args, train_dataset, eval_dataset)
    print(f"{result} It is saved in {args.output_dir}.")


if __name__ == "__main__":
    launch(main)
