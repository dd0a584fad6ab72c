"""Teach a reasoning model to think at length only where that helps.

The stages are short (optional), merge, sample, judge, train, evaluate and push. Finished ones are skipped.

accelerate launch recipes/hybrid_cot.py              # a small demo, into runs/hybrid_cot
accelerate launch recipes/hybrid_cot.py --config run.yaml --stages sample judge

recipes/configs/hybrid_cot_7b.yaml has the paper's settings, and the command for 8 GPUs.
"""

from trl import ModelConfig

from hf_optim import HybridCoTConfig
from hf_optim.pipelines import HybridCoTPipelineArguments, run_hybrid_cot
from hf_optim.scripts import launch, load_splits, parse_recipe

ARGUMENTS = HybridCoTPipelineArguments, HybridCoTConfig, ModelConfig


def main(argv: list[str]) -> None:
    pipeline_args, training_args, model_args = parse_recipe(argv, "hybrid_cot", ARGUMENTS)

    # Rows need a `prompt` and an `answer`. For another schema, add `transform=lambda rows: rows.map(...)`.
    train_dataset, eval_dataset = load_splits(pipeline_args, training_args.seed, feedback=False)

    result = run_hybrid_cot(model_args, training_args, pipeline_args, train_dataset, eval_dataset)
    if training_args.process_index == 0:
        print(f"\n{result}")
    training_args.distributed_state.destroy_process_group()


if __name__ == "__main__":
    launch(main)
