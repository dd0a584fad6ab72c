"""Fine-tune an encoder on texts with labels or numbers, while its linear head is solved exactly.

accelerate launch recipes/exact_head.py    # a small demo, into runs/exact_head
accelerate launch recipes/exact_head.py --dataset_name tickets.csv --label_columns team --test_split_size 0.2
"""

from trl import ModelConfig

from hf_optim.scripts import (
    checkpoint_to_resume,
    is_done,
    launch,
    parse_recipe,
    prepare_trainer,
    print_summary,
    push_saved_model,
    reserve_output_dir,
)
from hf_optim.tasks import (
    LabelledTextArguments,
    describe_exact_head,
    load_labelled_texts,
    load_text_classifier,
    tokenize_labelled_texts,
)
from hf_optim.trainers import ExactHeadConfig, ExactHeadTrainer

# Each field of these dataclasses is a flag. `hf-optim tune` passes an instance of each to `make_trainer`.
ARGUMENTS = LabelledTextArguments, ExactHeadConfig, ModelConfig


def make_trainer(
    script_args: LabelledTextArguments, training_args: ExactHeadConfig, model_args: ModelConfig
) -> ExactHeadTrainer:
    # For data in another schema, add `transform=lambda rows: rows.map(...)`. It runs before the columns are checked.
    data = load_labelled_texts(script_args, training_args)
    model, tokenizer = load_text_classifier(data, training_args, model_args)
    splits = tokenize_labelled_texts(data, tokenizer)
    return ExactHeadTrainer(
        model,
        args=training_args,
        train_dataset=splits["train"],
        eval_dataset=splits.get("eval"),
        processing_class=tokenizer,
    )


def main(argv: list[str]) -> None:
    script_args, training_args, model_args = parse_recipe(argv, "exact_head", ARGUMENTS)
    script_args.merge_adapter |= model_args.use_peft  # an adapter alone would lose the number and names of the labels
    with reserve_output_dir("exact_head", script_args, training_args, model_args):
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
        print_summary(trainer, describe_exact_head)
    trainer.accelerator.end_training()


if __name__ == "__main__":
    launch(main)
