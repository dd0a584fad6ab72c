"""Align a model with PRO on pairs, thumbs, scores, or a mixture of them.

accelerate launch recipes/pro.py                      # a small demo, into runs/pro
accelerate launch recipes/pro.py --model_name_or_path org/model --dataset_name feedback.csv --output_dir out
"""

from trl import ModelConfig, get_peft_config, get_quantization_config

from hf_optim import PROConfig, PROTrainer
from hf_optim.scripts import launch
from hf_optim.scripts.arguments import RecipeArguments
from hf_optim.scripts.splits import load_splits
from hf_optim.scripts.training import training_command

ARGUMENTS = RecipeArguments, PROConfig, ModelConfig


def make_trainer(recipe: RecipeArguments, args: PROConfig, model: ModelConfig) -> PROTrainer:
    train_dataset, eval_dataset = load_splits(recipe, args.seed)
    return PROTrainer(
        model.model_name_or_path,
        args=args,
        train_dataset=train_dataset,
        eval_dataset=eval_dataset,
        quantization_config=get_quantization_config(model),
        peft_config=get_peft_config(model),
    )


main = training_command("pro", ARGUMENTS, make_trainer)

if __name__ == "__main__":
    launch(main)
