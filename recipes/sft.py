"""Fine-tune a model on text, conversations, or prompts and completions, with any of our optimizers.

accelerate launch recipes/sft.py --optimizer msam    # a small demo, into runs/sft
accelerate launch recipes/sft.py --model_name_or_path org/model --dataset_name chats.jsonl --output_dir out
"""

from trl import ModelConfig, get_peft_config, get_quantization_config

from hf_optim.scripts import launch
from hf_optim.scripts.arguments import RecipeArguments
from hf_optim.scripts.splits import text_splits
from hf_optim.scripts.training import training_command
from hf_optim.trainers.sft import NamedOptimizerSFTConfig, RecordedSFTTrainer

ARGUMENTS = RecipeArguments, NamedOptimizerSFTConfig, ModelConfig


def make_trainer(recipe: RecipeArguments, args: NamedOptimizerSFTConfig, model: ModelConfig) -> RecordedSFTTrainer:
    layouts = [("prompt", "completion"), ("messages",), ("conversations",), (args.dataset_text_field,), ("input_ids",)]
    train_dataset, eval_dataset = text_splits(recipe, args, layouts)
    return RecordedSFTTrainer(
        model.model_name_or_path,
        args=args,
        train_dataset=train_dataset,
        eval_dataset=eval_dataset,
        quantization_config=get_quantization_config(model),
        peft_config=get_peft_config(model),
    )


main = training_command("sft", ARGUMENTS, make_trainer)

if __name__ == "__main__":
    launch(main)
