"""Align a model with plain DPO, the baseline of PRO and InfiFPO.

accelerate launch recipes/dpo.py                      # a small demo, into runs/dpo
accelerate launch recipes/dpo.py --model_name_or_path org/model --dataset_name pairs.jsonl --output_dir out
"""

from trl import ModelConfig, get_peft_config, get_quantization_config

from hf_optim import DPOConfig, DPOTrainer
from hf_optim.scripts import launch
from hf_optim.scripts.arguments import RecipeArguments
from hf_optim.scripts.splits import load_splits
from hf_optim.scripts.training import training_command

ARGUMENTS = RecipeArguments, DPOConfig, ModelConfig


def make_trainer(recipe: RecipeArguments, args: DPOConfig, model: ModelConfig) -> DPOTrainer:
    train_dataset, eval_dataset = load_splits(recipe, args.seed)
    return DPOTrainer(
        model.model_name_or_path,
        args=args,
        train_dataset=train_dataset,
        eval_dataset=eval_dataset,
        quantization_config=get_quantization_config(model),
        peft_config=get_peft_config(model),
    )


main = training_command("dpo", ARGUMENTS, make_trainer)

if __name__ == "__main__":
    launch(main)
