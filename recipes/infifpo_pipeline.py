"""InfiFPO's whole pipeline, from prompts alone.

The stages are sample, judge, pair, warm_up, score, train, evaluate and push. Finished ones are skipped.

accelerate launch recipes/infifpo_pipeline.py        # a small demo, into runs/infifpo_pipeline
accelerate launch recipes/infifpo_pipeline.py --config run.yaml --stages sample judge

recipes/configs/infifpo_pipeline_phi4.yaml has the paper's settings, and the command for 8 GPUs.
"""

from trl import ModelConfig

from hf_optim import InfiFPOConfig
from hf_optim.pipelines import InfiFPOPipelineArguments, run_infifpo
from hf_optim.scripts import launch, load_splits, parse_recipe

ARGUMENTS = InfiFPOPipelineArguments, InfiFPOConfig, ModelConfig


def main(argv: list[str]) -> None:
    pipeline_args, training_args, model_args = parse_recipe(argv, "infifpo_pipeline", ARGUMENTS)

    # Rows need a `prompt`, and what the judge reads. For another schema, add `transform=lambda rows: rows.map(...)`.
    train_dataset, eval_dataset = load_splits(pipeline_args, training_args.seed, feedback=False)

    result = run_infifpo(model_args, training_args, pipeline_args, train_dataset, eval_dataset)
    if training_args.process_index == 0:
        print(f"\n{result}")
    training_args.distributed_state.destroy_process_group()


if __name__ == "__main__":
    launch(main)
