"""Pretrain a Llama from scratch, with any of our optimizers.

accelerate launch recipes/pretrain.py --optimizer sara    # a small demo, into runs/pretrain
accelerate launch recipes/pretrain.py --dataset_name corpus.txt --max_length 256 --output_dir out

recipes/configs/pretrain_60m.yaml has GaLore's settings for 60M parameters, and the command for 8 GPUs.
"""

from hf_optim.scripts import (
    DataArguments,
    checkpoint_to_resume,
    is_done,
    launch,
    parse_recipe,
    prepare_trainer,
    print_summary,
    push_saved_model,
    reserve_output_dir,
    text_splits,
)
from hf_optim.tasks import ArchitectureArguments, make_llama, make_tokenizer
from hf_optim.trainers import PretrainingConfig, PretrainingTrainer

# Each field of these dataclasses is a flag. `hf-optim tune` passes an instance of each to `make_trainer`.
ARGUMENTS = DataArguments, PretrainingConfig, ArchitectureArguments


def make_trainer(
    script_args: DataArguments, training_args: PretrainingConfig, architecture: ArchitectureArguments
) -> PretrainingTrainer:
    # For data in another schema, add `transform=lambda rows: rows.map(...)`. It runs before the columns are checked.
    train_dataset, eval_dataset = text_splits(script_args, training_args, [(training_args.dataset_text_field,)])
    tokenizer = make_tokenizer(architecture, train_dataset, training_args)
    model = make_llama(architecture, tokenizer, training_args.max_length, training_args.seed)
    return PretrainingTrainer(
        model, args=training_args, train_dataset=train_dataset, eval_dataset=eval_dataset, processing_class=tokenizer
    )


def main(argv: list[str]) -> None:
    script_args, training_args, architecture = parse_recipe(argv, "pretrain", ARGUMENTS)
    with reserve_output_dir("pretrain", script_args, training_args):
        trainer = make_trainer(script_args, training_args, architecture)
        prepare_trainer(trainer, script_args)

        if not is_done(trainer, script_args):
            trainer.train(resume_from_checkpoint=checkpoint_to_resume(trainer))
            trainer.round_for_export()  # so that the weights are evaluated as they will be saved
            if trainer.eval_dataset is not None:
                trainer.evaluate()
            trainer.save_model()  # which also pushes, if `push_to_hub` is set
        elif training_args.push_to_hub:
            push_saved_model(trainer)
        print_summary(trainer)
    trainer.accelerator.end_training()


if __name__ == "__main__":
    launch(main)
