"""Fuse source models into a pivot with InfiFPO.

accelerate launch recipes/infifpo.py                  # a small demo, into runs/demo
accelerate launch recipes/infifpo.py --model_name_or_path org/pivot --source_models org/a --dataset_name pairs.jsonl

recipes/configs/infifpo_phi4.yaml has the command for Phi-4 on 8 GPUs, and infifpo_phi4_qlora.yaml that for one.
"""

from trl import ModelConfig, get_peft_config, get_quantization_config

from hf_optim import InfiFPOConfig, InfiFPOTrainer
from hf_optim.scripts import launch
from hf_optim.scripts.arguments import FusionArguments
from hf_optim.scripts.splits import load_splits
from hf_optim.scripts.training import training_command

ARGUMENTS = FusionArguments, InfiFPOConfig, ModelConfig


def make_trainer(recipe: FusionArguments, args: InfiFPOConfig, model: ModelConfig) -> InfiFPOTrainer:
    train_dataset, eval_dataset = load_splits(recipe, args.seed)
    return InfiFPOTrainer(
        model.model_name_or_path,
        args=args,
        train_dataset=train_dataset,
        eval_dataset=eval_dataset,
        quantization_config=get_quantization_config(model),
        peft_config=get_peft_config(model),
        source_models=recipe.sources(),
    )


main = training_command("infifpo", ARGUMENTS, make_trainer)

if __name__ == "__main__":
    launch(main)
