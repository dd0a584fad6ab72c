"""Align a model with plain DPO, the baseline of PRO and InfiFPO.

accelerate launch recipes/dpo.py                      # a small demo, into runs/dpo
accelerate launch recipes/dpo.py --model_name_or_path org/model --dataset_name pairs.jsonl --output_dir out
"""

from trl import ModelConfig, get_peft_config, get_quantization_config

from hf_optim import DPOConfig, DPOTrainer
from hf_optim.scripts import (
    RecipeArguments,
    checkpoint_to_resume,
    is_done,
    launch,
    load_splits,
    parse_recipe,
    prepare_trainer,
    print_summary,
    push_saved_model,
    reserve_output_dir,
)

# Each field of these dataclasses is a flag. `hf-optim tune` passes an instance of each to `make_trainer`.
ARGUMENTS = RecipeArguments, DPOConfig, ModelConfig


def make_trainer(script_args: RecipeArguments, training_args: DPOConfig, model_args: ModelConfig) -> DPOTrainer:
    # For data in another schema, add `transform=lambda rows: rows.map(...)`. It runs before the columns are checked.
    train_dataset, eval_dataset = load_splits(script_args, training_args.seed)
    return DPOTrainer(
        model_args.model_name_or_path,
        args=training_args,
        train_dataset=train_dataset,
        eval_dataset=eval_dataset,
        quantization_config=get_quantization_config(model_args),
        peft_config=get_peft_config(model_args),
    )


def main(argv: list[str]) -> None:
    # "dpo" names the demo's config, and then the trainer's method. A copy keeps both.
    script_args, training_args, model_args = parse_recipe(argv, "dpo", ARGUMENTS)
    with reserve_output_dir("dpo", script_args, training_args, model_args):
        trainer = make_trainer(script_args, training_args, model_args)
        prepare_trainer(trainer, script_args)

        if not is_done(trainer, script_args):
            trainer.train(resume_from_checkpoint=checkpoint_to_resume(trainer))
            trainer.round_for_export()  # so that the weights are evaluated as they will be saved
            if trainer.eval_dataset is not None:
                trainer.evaluate()
            if script_args.merge_adapter:
                trainer.merge_adapter()
            trainer.save_model()  # which also pushes, if `push_to_hub` is set
        elif training_args.push_to_hub:
            push_saved_model(trainer)
        print_summary(trainer)
    trainer.accelerator.end_training()


if __name__ == "__main__":
    launch(main)
