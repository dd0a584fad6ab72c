"""Fine-tune with forward passes only, on a classification task or on prompts and completions.

accelerate launch recipes/pazo.py    # a small demo, into runs/pazo
accelerate launch recipes/pazo.py --config recipes/configs/pazo_sst2.yaml
"""

from trl import ModelConfig, get_peft_config, get_quantization_config

from hf_optim import PaZOConfig, PaZOTrainer
from hf_optim.scripts import launch
from hf_optim.scripts.splits import ClassificationArguments, prompted_splits, template_for
from hf_optim.scripts.training import training_command

ARGUMENTS = ClassificationArguments, PaZOConfig, ModelConfig


def make_trainer(recipe: ClassificationArguments, args: PaZOConfig, model: ModelConfig) -> PaZOTrainer:
    template = template_for(recipe, args, model)
    train_dataset, eval_dataset = prompted_splits(recipe, template, args.seed)
    trainer = PaZOTrainer(
        model.model_name_or_path,
        args=args,
        train_dataset=train_dataset,
        eval_dataset=eval_dataset,
        quantization_config=get_quantization_config(model),
        peft_config=get_peft_config(model),
    )
    trainer._template = {} if template is None else vars(template)
    return trainer


main = training_command("pazo", ARGUMENTS, make_trainer)

if __name__ == "__main__":
    launch(main)
