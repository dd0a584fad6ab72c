"""Teach a reasoning model to think at length only where that helps.

The stages are short (optional), merge, sample, judge, train, evaluate and push. Finished ones are skipped.

accelerate launch recipes/hybrid_cot.py              # a small demo, into runs/hybrid_cot
accelerate launch recipes/hybrid_cot.py --config run.yaml --stages sample judge

recipes/configs/hybrid_cot_7b.yaml has the paper's settings, and the command for 8 GPUs.
"""

from trl import ModelConfig

from hf_optim import HybridCoTConfig
from hf_optim.pipelines.hybrid_cot import HybridArguments, HybridPipeline
from hf_optim.scripts import launch
from hf_optim.scripts.arguments import parse_recipe

ARGUMENTS = HybridArguments, HybridCoTConfig, ModelConfig


def main(argv: list[str]) -> None:
    HybridPipeline(*parse_recipe(argv, "hybrid_cot", ARGUMENTS)).run()


if __name__ == "__main__":
    launch(main)
