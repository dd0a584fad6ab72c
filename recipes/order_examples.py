"""Find the order of a prompt's few-shot examples that gives a language model its lowest loss.

python recipes/order_examples.py    # a small demo, into runs/order_examples
python recipes/order_examples.py --dataset_name stanfordnlp/sst2 --dataset_test_split validation --template sst2
python recipes/order_examples.py --dataset_name answers.jsonl --examples mine.jsonl --model_name_or_path org/model
"""

from hf_optim.scripts import launch
from hf_optim.scripts.arguments import parse_recipe
from hf_optim.solvers import birkhoff
from hf_optim.tasks.example_order import FewShotLoss, OrderArguments, claim_folder, compare, draw_rows, save, summary


def main(argv: list[str]) -> None:
    (recipe,) = parse_recipe(argv, "order_examples", (OrderArguments,))
    rows = draw_rows(recipe)
    count = len(rows.examples)
    with FewShotLoss(recipe, rows) as loss, claim_folder(loss, rows, recipe) as claimed:
        print(f"Trying up to {recipe.max_evaluations} orders of {count} examples on {len(rows.search)} rows.")
        found = birkhoff.minimize(loss, count, range(count), max_evaluations=recipe.max_evaluations, seed=recipe.seed)
        results = compare(loss, found, rows, recipe)
        save(results, rows, recipe, claimed)
    print(summary(results, recipe))


if __name__ == "__main__":
    launch(main)
