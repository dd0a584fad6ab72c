"""Pretrain a Llama from scratch, with any of our optimizers.

accelerate launch recipes/pretrain.py --optimizer sara    # a small demo, into runs/pretrain
accelerate launch recipes/pretrain.py --config recipes/configs/pretrain_60m.yaml --dataset_name corpus.txt
"""

from hf_optim._cli.arguments import DataArguments
from hf_optim._cli.main import launch
from hf_optim._cli.run import training_command
from hf_optim._cli.splits import load_splits
from hf_optim._cli.text import ArchitectureArguments, make_llama, make_tokenizer, with_layout
from hf_optim.trainers._sft import PretrainingConfig, PretrainingTrainer

ARGUMENTS = DataArguments, PretrainingConfig, ArchitectureArguments


def make_trainer(
    recipe: DataArguments, args: PretrainingConfig, architecture: ArchitectureArguments
) -> PretrainingTrainer:
    splits = zip(load_splits(recipe, args.seed, feedback=False), ("train", "eval"), strict=True)
    train_dataset, eval_dataset = (with_layout(rows, name, [(args.dataset_text_field,)]) for rows, name in splits)
    tokenizer = make_tokenizer(architecture, train_dataset, args)
    return PretrainingTrainer(
        make_llama(architecture, tokenizer, args.max_length, args.seed),
        args=args,
        train_dataset=train_dataset,
        eval_dataset=eval_dataset,
        processing_class=tokenizer,
    )


main = training_command("pretrain", ARGUMENTS, make_trainer)

if __name__ == "__main__":
    launch(main)
