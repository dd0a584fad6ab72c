"""InfiFPO's whole pipeline, from prompts and a judge, or from a few labels and many unlabelled prompts.

The stages are sample, judge, pair, score, warm_up, sample_unlabeled, train, evaluate and push.
Finished ones are skipped.

accelerate launch recipes/infifpo_pipeline.py        # a small demo, into runs/infifpo_pipeline
accelerate launch recipes/infifpo_pipeline.py --config run.yaml --stages sample judge
accelerate launch recipes/infifpo_pipeline.py --model_name_or_path org/pivot --source_models org/a \\
    --dataset_name few_pairs.jsonl --unlabeled_dataset_name prompts.jsonl

recipes/configs/infifpo_pipeline_phi4.yaml has the paper's settings, and the command for 8 GPUs.
"""

from trl import ModelConfig

from hf_optim import InfiFPOConfig
from hf_optim.pipelines import InfiFPOPipelineArguments, run_infifpo
from hf_optim.scripts import launch, load_splits, parse_recipe

ARGUMENTS = InfiFPOPipelineArguments, InfiFPOConfig, ModelConfig


def main(argv: list[str]) -> None:
    pipeline_args, training_args, model_args = parse_recipe(argv, "infifpo_pipeline", ARGUMENTS)

    # Rows need a `prompt` and what the judge reads; beside `unlabeled_dataset_name` they may be labelled pairs.
    # For another schema, add `transform=lambda rows: rows.map(...)`.
    train_dataset, eval_dataset = load_splits(pipeline_args, training_args.seed, feedback=False)

    # It reads the prompts of `unlabeled_dataset_name` itself. Pass `unlabeled_dataset=` for rows of your own.
    result = run_infifpo(model_args, training_args, pipeline_args, train_dataset, eval_dataset)
    if training_args.process_index == 0:
        print(f"\n{result}")
    training_args.distributed_state.destroy_process_group()


if __name__ == "__main__":
    launch(main)
