"""Hybrid chain of thought, from a reasoning model and problems with answers."""

import os
import shutil
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from datasets import Dataset
from trl import ModelConfig

from hf_optim.data.demo import demo_problems
from hf_optim.data.load import load_rows, renamed
from hf_optim.pipelines.arguments import PipelineArguments, PipelineResult
from hf_optim.pipelines.base import WEIGHT_FILES, Pipeline, counted_by_stage
from hf_optim.pipelines.stages import TRAIN, Stage
from hf_optim.reporting.card import label
from hf_optim.reporting.results import (
    DIFFICULTY_PICTURE,
    EVALUATION_NAME,
    by_difficulty,
    draw_difficulty,
)
from hf_optim.reporting.suites import in_one_dtype
from hf_optim.scoring.fingerprint import digest_rows
from hf_optim.scoring.rendering import ReasoningEncoder
from hf_optim.scoring.sources import Source
from hf_optim.scripts.arguments import column_mapping
from hf_optim.scripts.training import train_and_save
from hf_optim.synthesis.merging import write_merge
from hf_optim.synthesis.pairs import STYLES, build_bilevel_pairs
from hf_optim.synthesis.problems import as_problems
from hf_optim.trainers import HybridCoTConfig, HybridCoTTrainer
from hf_optim.trainers.fit.memory import Bounds
from hf_optim.trainers.fit.plan import Plan
from hf_optim.utils.options import SHARE, option

_DIFFICULTY_COLUMNS = ("difficulty", "level")


@dataclass
class HybridCoTPipelineArguments(PipelineArguments):
    """The settings of `run_hybrid_cot`, beside those of the trainer. In Python, `judge` may also be a function."""

    short_model_name_or_path: str | None = option(
        None, "A model that answers briefly, or a LoRA adapter on the long one."
    )
    short_dataset_name: str | None = option(
        None, "Or else short solutions (`prompt`, `completion`) to make that model from."
    )
    merge_weight: float = option(0.8, "The long model's share of the merge.")
    num_responses: int = option(12, "From each of the two models, to each problem.")
    temperature: float = option(0.6, "For sampling; 0 is greedy.")
    top_p: float = option(0.95, "Sample from the likeliest tokens that have this much probability.")
    max_new_tokens: int = option(16384, "A response is cut off there.")
    difficulty_column: str | None = option(
        None, "For the evaluation. By default `difficulty` or `level`, if there is one."
    )


def run_hybrid_cot(
    model: str | os.PathLike[str] | ModelConfig,
    args: HybridCoTConfig,
    pipeline_args: HybridCoTPipelineArguments,
    train_dataset: Dataset | None = None,
    eval_dataset: Dataset | None = None,
) -> PipelineResult:
    """Teach a reasoning model to think at length only where that helps, as `hf-optim hybrid_cot` does.

    The stages are short, merge, sample, judge, train, evaluate and push. It prints a line as each begins.
    A stage that is up to date is skipped, so a stopped run goes on.

    The short model trains for one epoch at 1e-5. Without a column of difficulty, the report takes thirds by the long
    model's length. An answer counts as long if it reasons in marks or says "wait" or "recheck", which are not the
    paper's whole list. Where that does not tell the two models apart, its length decides.

    Args:
        model: The long model: a Hub id or a folder, or TRL's `ModelConfig`, which can ask for LoRA.
        args: The settings of the stage `train`, and `output_dir`.
        pipeline_args: The settings of the other stages.
        train_dataset: Rows of `prompt` and `answer`. By default they are read as the `dataset_*`
            fields of `pipeline_args` say.
        eval_dataset: Held-out rows of the same form, for the stage `evaluate`.
    """
    return HybridPipeline(model, args, pipeline_args, train_dataset, eval_dataset).run()


class HybridPipeline(Pipeline):
    recipe: HybridCoTPipelineArguments
    args: HybridCoTConfig

    def __init__(
        self,
        model: str | os.PathLike[str] | ModelConfig,
        args: HybridCoTConfig,
        recipe: HybridCoTPipelineArguments,
        train_dataset: Dataset | None = None,
        eval_dataset: Dataset | None = None,
    ) -> None:
        if (recipe.short_model_name_or_path is None) == (recipe.short_dataset_name is None):
            raise ValueError(
                "Set either `short_model_name_or_path`, or `short_dataset_name` to train a short model on."
            )
        if recipe.sft_kwargs and recipe.short_dataset_name is None:
            raise ValueError("`sft_kwargs` has no effect with `short_model_name_or_path`. Remove it.")
        SHARE.check("merge_weight", recipe.merge_weight)
        super().__init__(model, args, recipe)
        if self.judge.model:
            raise ValueError(
                "Responses must be graded right or wrong. As `judge`, give `math`, `last_number` or a function."
            )
        self.start.name = "long"
        self.check_servers(list(STYLES))
        self._problems = self.load_problems(train_dataset, eval_dataset, drop_choices=True)
        columns = self._problems["test"].column_names if "test" in self._problems else []
        self._difficulty = recipe.difficulty_column or next((c for c in _DIFFICULTY_COLUMNS if c in columns), None)
        if self._difficulty not in (None, *columns):
            raise ValueError(
                f"`difficulty_column={self._difficulty!r}` is not among the held-out columns {columns}. Name one of "
                "them, or remove the option."
            )

    def stages(self) -> list[Stage]:
        recipe, problems = self.recipe, self._problems
        given = self._short() if recipe.short_model_name_or_path else None
        models = [self.start.fingerprint, given and given.fingerprint]
        sampling = [models, recipe.num_responses, self.sampling_settings([problems["train"]])]
        both, merged = [self.start, given or self.folder("short")], self.folder("merge")
        stages = [] if given else [self._short_stage()]
        stages += [
            Stage(
                "merge",
                self._merge,
                [models, recipe.merge_weight],
                ["short"],
                inputs=partial(self.model_inputs, *both),
                plan=self._plan_merge,
            ),
            Stage(
                "sample",
                self._sample,
                sampling,
                ["short"],
                inputs=lambda: {**self.model_inputs(*both), **self.server_inputs},
                is_cached=lambda: self.has_cached_samples([self.start, self._short()], problems["train"]),
                plan=self._plan_sample,
            ),
            self.judging_stage("judge", self._judge, self.judge.settings, ["sample"]),
            Stage(
                TRAIN,
                self._train,
                self.training_settings(self.args),
                ["merge", "judge"],
                inputs=partial(self.training_inputs, self.args, self.start, merged),
                outputs=WEIGHT_FILES,
                plan=self._plan_train,
            ),
        ]
        if "test" not in problems:
            self.say("Nothing will be evaluated. Give `eval_dataset_name` or `test_split_size`.")
            return stages
        settings = [self.sampling_settings([problems["test"]]), recipe.eval_num_responses, self._difficulty]
        evaluate = self.judging_stage(
            "evaluate",
            self._evaluate,
            [settings, self.judge.settings],
            [TRAIN],
            inputs=partial(self.model_inputs, *both, merged, self.output_dir),
            outputs=[EVALUATION_NAME],
            plan=partial(self.plan_evaluation, problems=problems["test"]),
        )
        return [*stages, evaluate]

    def other_inputs(self) -> list[str | None]:
        return [self.recipe.short_model_name_or_path, self.recipe.short_dataset_name]

    def _plan_merge(self, plan: Plan) -> None:
        if shape := plan.policy(self.model.model_name_or_path):
            plan.export(shape, self.folder("merge"))

    def _plan_sample(self, plan: Plan) -> None:
        problems = self._problems["train"]
        self.plan_sampling(plan, "long", self.start, problems)
        if self.recipe.short_model_name_or_path or "long" in self._servers:
            short = self._short() if self.recipe.short_model_name_or_path else self.start
            self.plan_sampling(plan, "short", short, problems)

    def _plan_train(self, plan: Plan) -> None:
        problems = self._problems["train"]
        pairs = len(problems) * (self.args.group_pairs + self.args.instance_pairs)
        self.plan_training(plan, self.args, self.row_length(problems, 2), Bounds(1, pairs))

    def _short(self) -> Source:
        return self.source(self.recipe.short_model_name_or_path or self.folder("short"), "short")

    def _short_stage(self) -> Stage:
        name = str(self.recipe.short_dataset_name)
        if name == "generated:problems":
            rows = demo_problems("solutions")
        else:
            rows = load_rows(name, encoding=self.recipe.dataset_encoding)
        mapping = column_mapping(self.recipe.dataset_columns) or {}
        rows = renamed(rows, {ours: yours for ours, yours in mapping.items() if yours in rows.column_names}, name)
        if "completion" not in rows.column_names:
            raise ValueError(f"{name} has the columns {rows.column_names}. Put the short solutions in `completion`.")
        rows = as_problems(rows, name, self.recipe, self.start.tokenizer)
        encoded = self.sft_rows(rows, "completion", ReasoningEncoder(self.start.tokenizer))
        args = self.sft_config("short", learning_rate=1e-5, lr_scheduler_type="constant", num_train_epochs=1)
        settings = [self.training_settings(args), digest_rows(encoded)]

        def plan(plan: Plan) -> None:
            longest = min(max(map(len, encoded["input_ids"])), args.max_length or 2**62)
            self.plan_training(plan, args, Bounds(0, longest), Bounds(len(encoded), len(encoded)), whole=False)

        def work(folder: Path) -> None:
            self.fine_tune(args, encoded, merge_adapter=False)

        return Stage("short", work, settings, inputs=partial(self.training_inputs, args, self.start), plan=plan)

    def _merge(self, folder: Path) -> None:
        if self.args.should_save:
            shutil.rmtree(folder, ignore_errors=True)
            write_merge(self.start.checkpoint, self._short().checkpoint, folder, self.recipe.merge_weight)

    def _sample(self, folder: Path) -> None:
        models = {"long": self.start, "short": self._short()}
        counted = {style: (model, self.recipe.num_responses) for style, model in models.items()}
        self.sample(counted, "style", {"train": self._problems["train"]})

    def _judge(self, folder: Path) -> None:
        graded = _right_or_wrong(self.judged(self.read("sample", "train")))
        self.save(folder / "train.jsonl", graded)
        for style in STYLES:
            grades = zip(graded["style"], graded["correct"], strict=True)
            own = [right for name, right in grades if name == style and right is not None]
            self.say(f"The {style} model is right in {sum(own)} of {len(own)} samples")

    def _train(self, folder: Path) -> None:
        build = partial(HybridCoTTrainer, str(self.folder("merge")), train_dataset=self.read("judge", "train"))
        with counted_by_stage(build_bilevel_pairs), self.trainer(build, self.args) as trainer:
            self.say(
                "Of {problems} problems, {long} prefer the long style, {short} the short one, and {unsolved} are "
                "unsolved. They give {group} group-level and {instance} instance-level pairs, of which {truncated} "
                "are truncated.".format(**trainer._counts)
            )
            short = self.recipe.short_model_name_or_path
            origin = self.provenance({"long": self.start.origin, "short": short}) | {
                "short_model": short,
                "short_dataset": self.recipe.short_dataset_name and label(self.recipe.short_dataset_name),
                "merge_weight": self.recipe.merge_weight,
            }
            trainer.set_provenance(details=origin)
            train_and_save(trainer, self.recipe)

    def _evaluate(self, folder: Path) -> None:
        problems, trained = self._problems["test"], self.source(self.output_dir, "trained")
        models = in_one_dtype(self.start, self._short(), self.source(self.folder("merge"), "merged"), trained)
        suite, place = self.answers(problems), self.place_for(models, problems)
        graded = {model.name: _right_or_wrong(suite.graded(model, place)) for model in models}
        # All models are compared on the problems that the judge graded for each of them.
        count = self.recipe.eval_num_responses
        ungraded = {i // count for own in graded.values() for i, right in enumerate(own["correct"]) if right is None}
        kept = [index for index in range(len(problems)) if index not in ungraded]
        if not kept:
            raise ValueError("The judge graded no held-out problem for every model. Make it return True or False.")
        responses = [count * index + number for index in kept for number in range(count)]
        levels = list(problems.select(kept)[self._difficulty]) if self._difficulty else None
        rows = by_difficulty({name: own.select(responses) for name, own in graded.items()}, levels, len(kept))
        if self.args.should_save and find_spec("matplotlib"):
            draw_difficulty(rows, self.output_dir / DIFFICULTY_PICTURE)
        self.publish(suite.compare(models[0], models[-1], place), rows)


def _right_or_wrong(judged: Dataset) -> Dataset:
    if "correct" not in judged.column_names:
        raise ValueError(
            "The judge gave rewards other than 0 and 1. Make it return True or False; the samples are kept."
        )
    return judged
