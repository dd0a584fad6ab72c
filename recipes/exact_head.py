"""Fine-tune an encoder on texts with labels or numbers, while its linear head is solved exactly.

accelerate launch recipes/exact_head.py    # a small demo, into runs/exact_head
accelerate launch recipes/exact_head.py --dataset_name tickets.csv --label_columns team --test_split_size 0.2
"""

from trl import ModelConfig

from hf_optim.scripts import launch
from hf_optim.scripts.training import check_export, training_command
from hf_optim.tasks.exact_head import LabelledTextArguments, summary, trainer_arguments
from hf_optim.trainers.exact_head import ExactHeadConfig, ExactHeadTrainer

ARGUMENTS = LabelledTextArguments, ExactHeadConfig, ModelConfig


def make_trainer(recipe: LabelledTextArguments, args: ExactHeadConfig, model: ModelConfig) -> ExactHeadTrainer:
    recipe.merge_adapter |= model.use_peft  # an adapter alone would lose the number and names of the labels
    check_export(recipe, args, model)
    return ExactHeadTrainer(args=args, **trainer_arguments(recipe, args, model))


main = training_command("exact_head", ARGUMENTS, make_trainer, summary)

if __name__ == "__main__":
    launch(main)
