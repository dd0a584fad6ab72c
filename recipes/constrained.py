"""Fine-tune a model, while its KL divergence from the initial model on some retained prompts stays under a limit.

accelerate launch recipes/constrained.py    # a small demo, into runs/constrained
accelerate launch recipes/constrained.py --model_name_or_path org/model --dataset_name chats.jsonl \\
    --retained_dataset_name prompts.jsonl --kl_limit 0.05 --use_peft --output_dir out
"""

from trl import ModelConfig, get_peft_config, get_quantization_config

from hf_optim import ConstrainedConfig, ConstrainedTrainer
from hf_optim.scripts import (
    RetainedArguments,
    checkpoint_to_resume,
    describe_limit,
    is_done,
    launch,
    parse_recipe,
    prepare_trainer,
    print_summary,
    push_saved_model,
    reserve_output_dir,
    retained_splits,
    text_splits,
)

# Each field of these dataclasses is a flag. `hf-optim tune` passes an instance of each to `make_trainer`.
ARGUMENTS = RetainedArguments, ConstrainedConfig, ModelConfig


def make_trainer(
    script_args: RetainedArguments, training_args: ConstrainedConfig, model_args: ModelConfig
) -> ConstrainedTrainer:
    text_column = training_args.dataset_text_field
    layouts = [("prompt", "completion"), ("messages",), ("conversations",), (text_column,), ("input_ids",)]
    # To keep several skills, each within the limit, pass a mapping such as {"code": rows, "french": rows}.
    retained_dataset, retained_eval_dataset = retained_splits(script_args, training_args.seed)
    train_dataset, eval_dataset = text_splits(script_args, training_args, layouts)
    return ConstrainedTrainer(
        model_args.model_name_or_path,
        args=training_args,
        train_dataset=train_dataset,
        eval_dataset=eval_dataset,
        retained_dataset=retained_dataset,
        retained_eval_dataset=retained_eval_dataset,
        quantization_config=get_quantization_config(model_args),
        peft_config=get_peft_config(model_args),
    )


def main(argv: list[str]) -> None:
    script_args, training_args, model_args = parse_recipe(argv, "constrained", ARGUMENTS)
    with reserve_output_dir("constrained", script_args, training_args, model_args):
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
            trainer.accelerator.print(describe_limit(trainer.retained_metrics))
        elif training_args.push_to_hub:
            push_saved_model(trainer)
        print_summary(trainer)
    trainer.accelerator.end_training()


if __name__ == "__main__":
    launch(main)
