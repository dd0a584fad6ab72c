"""Train a multi-label classifier while agents choose its augmentation, optimizer, schedule and loss.

accelerate launch recipes/mat_agent.py    # a small demo, into runs/mat_agent
accelerate launch recipes/mat_agent.py --dataset_name table.csv --label_columns 'Class*'
accelerate launch recipes/mat_agent.py --dataset_name photos --model_name_or_path microsoft/resnet-50

A table's new network trains at a rate of 1e-3; with `--config`, set `learning_rate` yourself. A folder of images needs
a metadata.csv, .jsonl or .parquet, as in Datasets.
"""

from trl import ModelConfig

from hf_optim import MATAgentConfig, MATAgentTrainer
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
    MultiLabelArguments,
    NetworkArguments,
    describe_multilabel,
    load_multilabel_data,
    make_multilabel_model,
)

# Each field of these dataclasses is a flag. `hf-optim tune` passes an instance of each to `make_trainer`.
ARGUMENTS = MultiLabelArguments, MATAgentConfig, ModelConfig, NetworkArguments


def make_trainer(
    script_args: MultiLabelArguments,
    training_args: MATAgentConfig,
    model_args: ModelConfig,
    network_args: NetworkArguments,
) -> MATAgentTrainer:
    # For data in another schema, add `transform=lambda rows: rows.map(...)`. It runs before the columns are checked.
    data = load_multilabel_data(script_args, training_args, images=model_args.model_name_or_path is not None)
    return MATAgentTrainer(
        **make_multilabel_model(data, training_args, model_args, network_args),
        args=training_args,
        train_dataset=data.train,
        eval_dataset=data.validation,
        test_dataset=data.test,
    )


def main(argv: list[str]) -> None:
    script_args, training_args, model_args, network_args = parse_recipe(argv, "mat_agent", ARGUMENTS)
    with reserve_output_dir("mat_agent", script_args, training_args, model_args):
        trainer = make_trainer(script_args, training_args, model_args, network_args)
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
        print_summary(trainer, describe_multilabel)
    trainer.accelerator.end_training()


if __name__ == "__main__":
    launch(main)
