"""Train a multi-label classifier while agents choose its augmentation, optimizer, schedule and loss.

accelerate launch recipes/mat_agent.py    # a small demo, into runs/mat_agent
accelerate launch recipes/mat_agent.py --dataset_name table.csv --label_columns 'Class*'
accelerate launch recipes/mat_agent.py --dataset_name photos --model_name_or_path microsoft/resnet-50
"""

from trl import ModelConfig

from hf_optim import MATAgentConfig, MATAgentTrainer
from hf_optim.scripts import launch
from hf_optim.scripts.training import training_command
from hf_optim.tasks.multilabel import MultiLabelArguments, NetworkArguments, summary, trainer_arguments

ARGUMENTS = MultiLabelArguments, MATAgentConfig, ModelConfig, NetworkArguments


def make_trainer(
    recipe: MultiLabelArguments, args: MATAgentConfig, model: ModelConfig, network: NetworkArguments
) -> MATAgentTrainer:
    return MATAgentTrainer(args=args, **trainer_arguments(recipe, args, model, network))


main = training_command("mat_agent", ARGUMENTS, make_trainer, summary)

if __name__ == "__main__":
    launch(main)
