"""Pretrain a Llama from scratch, with any of our optimizers.

accelerate launch recipes/pretrain.py --optimizer sara    # a small demo, into runs/pretrain
accelerate launch recipes/pretrain.py --dataset_name corpus.txt --max_length 256 --output_dir out

recipes/configs/pretrain_60m.yaml has GaLore's settings for 60M parameters, and the command for 8 GPUs.
"""

from hf_optim.scripts import launch
from hf_optim.scripts.arguments import DataArguments
from hf_optim.scripts.splits import text_splits
from hf_optim.scripts.training import training_command
from hf_optim.tasks.pretraining import ArchitectureArguments, make_llama, make_tokenizer
from hf_optim.trainers.sft import PretrainingConfig, PretrainingTrainer

ARGUMENTS = DataArguments, PretrainingConfig, ArchitectureArguments


def make_trainer(
    recipe: DataArguments, args: PretrainingConfig, architecture: ArchitectureArguments
) -> PretrainingTrainer:
    train_dataset, eval_dataset = text_splits(recipe, args, [(args.dataset_text_field,)])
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
