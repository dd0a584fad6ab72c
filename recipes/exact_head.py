"""Fine-tune an encoder on texts with labels or numbers, while its linear head is solved exactly.

accelerate launch recipes/exact_head.py    # a small demo, into runs/exact_head
accelerate launch recipes/exact_head.py --dataset_name tickets.csv --label_columns team --test_split_size 0.2
"""

from trl import ModelConfig

from hf_optim._cli.arguments import parse_recipe
from hf_optim._cli.exact_head import LabelledTextArguments, summary, trainer_arguments
from hf_optim._cli.main import launch
from hf_optim._cli.run import check_export, train_and_save
from hf_optim.trainers._exact_head import ExactHeadConfig, ExactHeadTrainer

ARGUMENTS = LabelledTextArguments, ExactHeadConfig, ModelConfig


def make_trainer(recipe: LabelledTextArguments, args: ExactHeadConfig, model: ModelConfig) -> ExactHeadTrainer:
    recipe.merge_adapter |= model.use_peft  # an adapter alone would lose the number and names of the labels
    check_export(recipe, args, model)
    return ExactHeadTrainer(args=args, **trainer_arguments(recipe, args, model))


def main(argv: list[str]) -> None:
    recipe, args, model = parse_recipe(argv, "exact_head", ARGUMENTS)
    trainer = make_trainer(recipe, args, model)
    train_and_save(trainer, recipe)
    trainer.accelerator.print(summary(trainer.state.log_history))
    trainer.accelerator.print(f"Saved the model and its card to {args.output_dir}")
    if args.push_to_hub:
        trainer.accelerator.print(f"Pushed it to {trainer.hub_model_id}")
    trainer.accelerator.end_training()


if __name__ == "__main__":
    launch(main)
