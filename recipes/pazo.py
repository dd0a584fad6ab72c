"""Fine-tune in the memory of inference, on a classification task or on prompts and completions.

accelerate launch recipes/pazo.py    # a small demo, into runs/pazo
accelerate launch recipes/pazo.py --config recipes/configs/pazo_sst2.yaml
"""

from trl import ModelConfig, get_peft_config, get_quantization_config

from hf_optim import PaZOConfig, PaZOTrainer
from hf_optim.scripts import (
    ClassificationArguments,
    checkpoint_to_resume,
    is_done,
    launch,
    parse_recipe,
    prepare_trainer,
    print_summary,
    prompted_splits,
    push_saved_model,
    reserve_output_dir,
    template_for,
)

# Each field of these dataclasses is a flag. `hf-optim tune` passes an instance of each to `make_trainer`.
ARGUMENTS = ClassificationArguments, PaZOConfig, ModelConfig


def make_trainer(
    script_args: ClassificationArguments, training_args: PaZOConfig, model_args: ModelConfig
) -> PaZOTrainer:
    template = template_for(script_args, training_args, model_args)
    # For data in another schema, add `transform=lambda rows: rows.map(...)`. It runs before the columns are checked.
    train_dataset, eval_dataset = prompted_splits(script_args, template, training_args.seed)
    trainer = PaZOTrainer(
        model_args.model_name_or_path,
        args=training_args,
        train_dataset=train_dataset,
        eval_dataset=eval_dataset,
        quantization_config=get_quantization_config(model_args),
        peft_config=get_peft_config(model_args),
    )
    if template is not None:
        trainer.set_provenance(details=vars(template))  # the card quotes it
    return trainer


def main(argv: list[str]) -> None:
    script_args, training_args, model_args = parse_recipe(argv, "pazo", ARGUMENTS)
    with reserve_output_dir("pazo", script_args, training_args, model_args):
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
