"""The stages of `recipes/infifpo_pipeline.py`."""

import random
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from datasets import Dataset
from trl import ModelConfig

from hf_optim._cli.common.arguments import FusionArguments
from hf_optim._cli.common.splits import scored_splits
from hf_optim._cli.common.training import train_and_save
from hf_optim._cli.score import save_scored
from hf_optim._cli.staged.pipeline import MODEL_FILES, Pipeline, PipelineArguments, counted_by_stage
from hf_optim._cli.staged.stages import Stage
from hf_optim._fields import option
from hf_optim._options import DECAY_RATE
from hf_optim.reporting._harness import HarnessTasks
from hf_optim.reporting._results import EVALUATION_NAME
from hf_optim.reporting._suites import Preferences, Suite, measure
from hf_optim.scoring._sources import resolve_sources
from hf_optim.synthesis import build_ranked_pairs
from hf_optim.synthesis._sampling import Sampler
from hf_optim.trainers import InfiFPOConfig, InfiFPOTrainer
from hf_optim.trainers._arguments import as_mapping

PIVOT = "pivot"
_TASK_OPTIONS = ("include_path", "allow_code_execution", "limit", "num_fewshot", "apply_chat_template")


@dataclass
class FusionPipelineArguments(PipelineArguments, FusionArguments):
    source_num_responses: int = option(4, "From each source, to each prompt.")
    pivot_num_responses: int = option(8, "From the pivot, to each prompt.")
    warm_up_share: float = option(0.5, "The share of the pairs for the supervised stage; 0 leaves that out.")
    tasks: list[str] | None = field(default=None, metadata={"help": "`lm-eval` tasks; `infifpo` is the paper's list."})
    task_kwargs: dict[str, Any] | str | None = field(
        default=None, metadata={"help": f"For the tasks: {', '.join(_TASK_OPTIONS)}. JSON in a flag."}
    )


class FusionPipeline(Pipeline):
    recipe: FusionPipelineArguments
    args: InfiFPOConfig

    def __init__(self, recipe: FusionPipelineArguments, args: InfiFPOConfig, model: ModelConfig) -> None:
        DECAY_RATE.check("warm_up_share", recipe.warm_up_share)
        if recipe.sft_kwargs and not recipe.warm_up_share:
            raise ValueError("`sft_kwargs` has no effect with `warm_up_share=0`. Remove it.")
        super().__init__(recipe, args, model)
        self.start.name, self._sources = PIVOT, resolve_sources(recipe.sources(), args.trust_remote_code)
        self._models = {source.name: (source, recipe.source_num_responses) for source in self._sources}
        if not self._models or PIVOT in self._models:
            raise ValueError(f"Set `source_models` to one or more models, none of them with the name {PIVOT!r}.")
        self._models[PIVOT] = self.start, recipe.pivot_num_responses
        self.check_servers(list(self._models))
        self._problems = self.load_problems()
        for source in self._sources:
            for rows in self._problems.values():
                Sampler(source, rows, self.sampling)
        if args.eval_strategy != "no" and "test" not in self._problems:
            raise ValueError("`eval_strategy` needs held-out prompts. Give `eval_dataset_name` or `test_split_size`.")
        options = as_mapping("task_kwargs", recipe.task_kwargs)
        if options and (not recipe.tasks or not set(options) <= set(_TASK_OPTIONS)):
            raise ValueError(f"`task_kwargs` needs `tasks`, and takes only {list(_TASK_OPTIONS)}; got {list(options)}.")
        evaluates = "evaluate" in (recipe.stages or ["evaluate"])
        self._tasks: list[Suite] = [HarnessTasks(recipe.tasks, **options)] if recipe.tasks and evaluates else []

    def stages(self) -> list[Stage]:
        recipe, args = self.recipe, self.args
        models = {
            name: [model.fingerprint, model.template_kwargs, count] for name, (model, count) in self._models.items()
        }
        stages = [
            Stage("sample", self._sample, [models, self.sampling_settings(self._problems.values())]),
            Stage("judge", self._judge, self.judge_settings(), ["sample"]),
            Stage("pair", self._pair, [args._sides, args.seed, recipe.warm_up_share], ["judge"]),
            *([self._warm_up_stage()] if recipe.warm_up_share else []),
            Stage("score", self._score, [models, args.max_length], ["pair"]),
            Stage("train", self._train, self.training_settings(args), ["warm_up", "score"], outputs=MODEL_FILES),
        ]
        if "test" not in self._problems and not recipe.tasks:
            self.say("Nothing will be evaluated. Give `eval_dataset_name`, `test_split_size` or `tasks`.")
            return stages
        settings = [recipe.tasks, recipe.task_kwargs, recipe.eval_num_responses]
        return [*stages, Stage("evaluate", self._evaluate, settings, ["train", "pair"], outputs=[EVALUATION_NAME])]

    def _sample(self, folder: Path) -> None:
        for split, problems in self._problems.items():
            self.sample(self._models, "model", problems, folder / f"{split}.jsonl")

    def _judge(self, folder: Path) -> None:
        for split in self._problems:
            self.save(folder / f"{split}.jsonl", self.judged(self.read("sample", split)))

    def _pair(self, folder: Path) -> None:
        pairs, share = self._pairs("train"), self.recipe.warm_up_share
        if share and len(pairs) < 2:
            raise ValueError("There is only one pair, and two stages to train. Add prompts, or set `warm_up_share=0`.")
        order = random.Random(self.args.seed).sample(range(len(pairs)), len(pairs))
        boundary = min(max(round(share * len(pairs)), 1), len(pairs) - 1) if share else 0
        for split, part in (("warm_up", order[:boundary]), ("train", order[boundary:])):
            if part:
                self.save(folder / f"{split}.jsonl", pairs.select(part))
        self.say(f"{boundary} pairs are for the warm-up, and {len(pairs) - boundary} for InfiFPO")
        if "test" in self._problems:
            try:
                self.save(folder / "test.jsonl", self._pairs("test"))
            except ValueError as error:
                self.say(f"There will be no held-out preference accuracy. {error}")

    def _pairs(self, split: str) -> Dataset:
        pivot = PIVOT if "chosen_pivot" in self.args._sides else None
        with counted_by_stage(build_ranked_pairs):
            pairs = build_ranked_pairs(self.read("judge", split), pivot=pivot, seed=self.args.seed)
        prompts = len(self._problems[split])
        self.say(f"{len(pairs)} of {prompts} {split} prompts have a better and a worse response, and so give a pair")
        return pairs

    def _warm_up_stage(self) -> Stage:
        paper = {"learning_rate": 1e-6, "num_train_epochs": 3, "lr_scheduler_type": "cosine", "warmup_steps": 0.1}
        args = self.sft_config("warm_up", **paper)

        def work(folder: Path) -> None:
            self.fine_tune(
                args, self.sft_rows(self.read("pair", "warm_up"), "chosen", self.start.encoder), merge_adapter=True
            )

        return Stage("warm_up", work, self.training_settings(args), ["pair"])

    def _score(self, folder: Path) -> None:
        pairs = {split: rows for split in ("train", "test") if (rows := self.read("pair", split)) is not None}
        save_scored(pairs, self._sources, self.model.model_name_or_path, self.args, folder)

    def _train(self, folder: Path) -> None:
        pivot = str(self.folder("warm_up")) if self.recipe.warm_up_share else self.model.model_name_or_path
        train, test = scored_splits(self.folder("score"))
        trainer = InfiFPOTrainer(
            pivot, args=self.args, train_dataset=train, eval_dataset=test, **self.adapter_options()
        )
        trainer._origin = {"base_model": self.start.origin, "warm_up_share": self.recipe.warm_up_share}
        train_and_save(trainer, self.recipe)

    def _evaluate(self, folder: Path) -> None:
        suites: list[Suite] = []
        if "test" in self._problems:
            answers, pairs = self.answers(self._problems["test"]), self.read("pair", "test")
            suites += [answers] if pairs is None else [Preferences(answers.name, pairs), answers]
        self.publish(measure(suites + self._tasks, self.start, self.source(self.output_dir, "trained"), self.place))
