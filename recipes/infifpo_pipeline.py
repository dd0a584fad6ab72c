"""InfiFPO's whole pipeline, from prompts alone.

The stages are sample, judge, pair, warm_up, score, train, evaluate and push. Finished ones are skipped.

accelerate launch recipes/infifpo_pipeline.py        # a small demo, into runs/infifpo_pipeline
accelerate launch recipes/infifpo_pipeline.py --config run.yaml --stages sample judge

recipes/configs/infifpo_pipeline_phi4.yaml has the paper's settings, and the command for 8 GPUs.
"""

from trl import ModelConfig

from hf_optim import InfiFPOConfig
from hf_optim.pipelines.fusion import FusionPipeline, FusionPipelineArguments
from hf_optim.scripts import launch
from hf_optim.scripts.arguments import parse_recipe

ARGUMENTS = FusionPipelineArguments, InfiFPOConfig, ModelConfig


def main(argv: list[str]) -> None:
    FusionPipeline(*parse_recipe(argv, "infifpo_pipeline", ARGUMENTS)).run()


if __name__ == "__main__":
    launch(main)
