"""InfiFPO from prompts: all of them judged, or a few labelled and the others ranked by the sources."""

import copy
import os
import random
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from datasets import Dataset
from trl import ModelConfig, get_quantization_config

from hf_optim.pipelines import few_labels
from hf_optim.pipelines.arguments import PipelineArguments, PipelineResult
from hf_optim.pipelines.base import WEIGHT_FILES, Pipeline, counted_by_stage
from hf_optim.pipelines.fusion_data import FusionData
from hf_optim.pipelines.scoring import save_scored
from hf_optim.pipelines.stages import TRAIN, Inputs, Stage
from hf_optim.pipelines.survey import survey_sources
from hf_optim.reporting.harness import HarnessTasks
from hf_optim.reporting.results import EVALUATION_NAME
from hf_optim.reporting.suites import Preferences, Suite, measure
from hf_optim.reporting.survey import SourceSurvey, require_enough_pairs
from hf_optim.scoring.fingerprint import digest, digest_rows
from hf_optim.scoring.sources import Source, resolve_sources
from hf_optim.scripts.arguments import FusionArguments
from hf_optim.scripts.splits import scored_splits
from hf_optim.scripts.training import train_and_save
from hf_optim.synthesis import build_ranked_pairs
from hf_optim.trainers import InfiFPOConfig, InfiFPOTrainer
from hf_optim.trainers.arguments import as_mapping
from hf_optim.trainers.fit.memory import Bounds
from hf_optim.trainers.fit.plan import Plan
from hf_optim.utils.options import DECAY_RATE, option
from hf_optim.utils.ranks import gather_over_ranks

_PIVOT = "pivot"
_SAMPLE_UNLABELED = "sample_unlabeled"
# Beside unlabelled prompts, the warm-up leaves so many pairs to the calibration. It cannot share them: a pivot that has
# learnt a pair's chosen answer predicts that label, and the sources would seem to add nothing.
_CALIBRATION_PAIRS = 128
_TASK_OPTIONS = ("include_path", "allow_code_execution", "limit", "num_fewshot", "apply_chat_template")


@dataclass
class InfiFPOPipelineArguments(PipelineArguments, FusionArguments):
    """The settings of `run_infifpo`, beside those of the trainer. In Python, `judge` may also be a function."""

    unlabeled_dataset_name: str | None = option(
        None, "Unlabelled prompts. The sources rank their answers. `dataset_name` is then a few pairs or prompts."
    )
    source_num_responses: int = option(4, "From each source, to each prompt.")
    pivot_num_responses: int = option(8, "From the pivot, to each prompt.")
    warm_up_share: float = option(0.5, "The share of the pairs for the supervised stage; 0 leaves that out.")
    tasks: list[str] | None = field(default=None, metadata={"help": "`lm-eval` tasks; `infifpo` is the paper's list."})
    task_kwargs: dict[str, Any] | str | None = field(
        default=None, metadata={"help": f"For the tasks: {', '.join(_TASK_OPTIONS)}. JSON in a flag."}
    )


def run_infifpo(
    model: str | os.PathLike[str] | ModelConfig,
    args: InfiFPOConfig,
    pipeline_args: InfiFPOPipelineArguments,
    train_dataset: Dataset | None = None,
    eval_dataset: Dataset | None = None,
    *,
    unlabeled_dataset: Dataset | None = None,
) -> PipelineResult:
    """Run InfiFPO from prompts, as `hf-optim infifpo_pipeline` does.

    The stages are sample, judge, pair, score, warm_up, sample_unlabeled, train, evaluate and push. It prints a line as
    each begins, and the survey of the sources in `score`. A stage that is up to date is skipped, so a stopped run
    goes on.

    Beside unlabelled prompts, the warm-up gets only the pairs beyond the first 128, and the sources are surveyed again
    after it. Repeated and held-out prompts are left out, equal answers are merged, and a prompt that is left with one
    answer is dropped; all are counted. A training row holds all answers to its prompt, and so takes up to
    `pivot_num_responses` / 2 times a pair's memory.

    A judge that is a function in memory runs again each time. Later stages are still skipped if its rewards are the
    same.

    Args:
        model: The pivot: a Hub id or a folder, or TRL's `ModelConfig`, which can ask for LoRA.
        args: The settings of the stage `train`, and `output_dir`.
        pipeline_args: The settings of the other stages.
        train_dataset: Rows with a `prompt`, for the judge. With `unlabeled_dataset` they may be labelled pairs, which
            need no judge. By default they are read as the `dataset_*` fields of `pipeline_args` say.
        eval_dataset: Held-out rows of the same form, for the stage `evaluate`.
        unlabeled_dataset: Prompts that the pivot answers. The calibrated sources rank its answers. By default
            those of `unlabeled_dataset_name`, if that is set.
    """
    return FusionPipeline(model, args, pipeline_args, train_dataset, eval_dataset, unlabeled_dataset).run()


class FusionPipeline(Pipeline):
    recipe: InfiFPOPipelineArguments
    args: InfiFPOConfig

    def __init__(
        self,
        model: str | os.PathLike[str] | ModelConfig,
        args: InfiFPOConfig,
        recipe: InfiFPOPipelineArguments,
        train_dataset: Dataset | None = None,
        eval_dataset: Dataset | None = None,
        unlabeled_dataset: Dataset | None = None,
    ) -> None:
        DECAY_RATE.check("warm_up_share", recipe.warm_up_share)
        if recipe.sft_kwargs and not recipe.warm_up_share:
            raise ValueError("`sft_kwargs` has no effect with `warm_up_share=0`. Remove it.")
        super().__init__(model, args, recipe)
        self.start.name = _PIVOT
        self._sources = resolve_sources(recipe.sources(), args.trust_remote_code)
        self._models = {source.name: (source, recipe.source_num_responses) for source in self._sources}
        if not self._models or _PIVOT in self._models:
            raise ValueError(f"Set `source_models` to one or more models, none of them with the name {_PIVOT!r}.")
        self._models[_PIVOT] = self.start, recipe.pivot_num_responses
        self.check_servers(list(self._models))
        self.sample_on_their_servers(self._sources)
        if unlabeled_dataset is None:
            unlabeled_dataset = few_labels.load_unlabeled_prompts(recipe)
        data = FusionData(self, self._sources, self.splits(train_dataset, eval_dataset), unlabeled_dataset)
        self._problems, self._given, self._unlabeled_prompts = data.problems, data.pairs, data.unlabeled
        if args.eval_strategy != "no" and "test" not in self._problems:
            raise ValueError("`eval_strategy` needs held-out prompts. Give `eval_dataset_name` or `test_split_size`.")
        if args.eval_strategy != "no" and self._given and "test" not in self._given:
            raise ValueError(
                "The train data holds labelled pairs, so `eval_strategy` needs held-out pairs too. "
                "Give pairs as `eval_dataset_name`, or remove `eval_strategy`."
            )
        options = as_mapping("task_kwargs", recipe.task_kwargs)
        if options and (not recipe.tasks or not set(options) <= set(_TASK_OPTIONS)):
            raise ValueError(f"`task_kwargs` needs `tasks`, and takes only {list(_TASK_OPTIONS)}; got {list(options)}.")
        evaluates = self.is_asked_for("evaluate")
        self._tasks = [HarnessTasks(recipe.tasks, **options)] if recipe.tasks and evaluates else []

    # The stages, and what each depends on.

    def stages(self) -> list[Stage]:
        recipe, args, has_unlabeled = self.recipe, self.args, self._unlabeled_prompts is not None
        pairing = [args._sides, args.seed, recipe.warm_up_share]
        if has_unlabeled:
            pairing += [_CALIBRATION_PAIRS, [digest_rows(few_labels.pair_columns(p)) for p in self._given.values()]]
        everyone = [self.start, *self._sources]
        warmed_up = [self.folder("warm_up")] if recipe.warm_up_share else []
        stages = [
            *([] if self._given else self._labelling_stages()),
            Stage("pair", self._pair, pairing, ["judge"]),
            Stage(
                "score",
                self._score,
                [self._model_settings, args.max_length, *(["survey decides"] if has_unlabeled else [])],
                ["pair"],
                inputs=lambda: {**self.model_inputs(*everyone), **(self.server_inputs if has_unlabeled else {})},
                plan=self._plan_score,
            ),
            *([self._warm_up_stage()] if recipe.warm_up_share else []),
            *([self._unlabeled_stage(self._unlabeled_prompts)] if self._unlabeled_prompts is not None else []),
            Stage(
                TRAIN,
                self._train,
                self.training_settings(args),
                ["warm_up", "score", _SAMPLE_UNLABELED],
                inputs=partial(self.training_inputs, args, self.start, *warmed_up),
                outputs=WEIGHT_FILES,
                plan=self._plan_train,
            ),
        ]
        if "test" not in self._problems and not recipe.tasks:
            self.say("Nothing will be evaluated. Give `eval_dataset_name`, `test_split_size` or `tasks`.")
            return stages
        return [*stages, self._evaluation_stage()]

    @property
    def _model_settings(self) -> dict[str, list[Any]]:
        return {name: [m.fingerprint, m.template_kwargs, count] for name, (m, count) in self._models.items()}

    def _labelling_stages(self) -> list[Stage]:
        prompts, everyone = self._problems["train"], [self.start, *self._sources]
        return [
            Stage(
                "sample",
                self._sample,
                [self._model_settings, self.sampling_settings(self._problems.values())],
                inputs=lambda: {**self.model_inputs(*everyone), **self.server_inputs},
                is_cached=partial(self.has_cached_samples, everyone, prompts),
                plan=self._plan_sample,
            ),
            self.judging_stage(
                "judge", self._judge, self.judge.settings, ["sample"], plan=lambda p: self.plan_judging(p, prompts)
            ),
        ]

    def _warm_up_stage(self) -> Stage:
        paper = {"learning_rate": 1e-6, "num_train_epochs": 3, "lr_scheduler_type": "cosine", "warmup_steps": 0.1}
        args = self.sft_config("warm_up", **paper)

        def work(folder: Path) -> None:
            if (pairs := self.read("pair", "warm_up")) is None:
                self.say(f"There is no warm-up: it gets only pairs beyond the {_CALIBRATION_PAIRS} that calibrate")
            else:
                self.fine_tune(args, self.sft_rows(pairs, "chosen", self.start.encoder), merge_adapter=True)

        def plan(plan: Plan) -> None:
            prompts = self._problems["train"]
            if count := self._warm_up_count(max(len(prompts), 2)):
                self.plan_training(plan, args, self.row_length(prompts, 1), Bounds(1, count))

        # The survey in `score` may end a run on unlabelled prompts.
        needs = ["pair"] if self._unlabeled_prompts is None else ["pair", "score"]
        inputs = partial(self.training_inputs, args, self.start)
        return Stage("warm_up", work, self.training_settings(args), needs, inputs=inputs, plan=plan)

    def _unlabeled_stage(self, prompts: Dataset) -> Stage:
        return Stage(
            _SAMPLE_UNLABELED,
            partial(self._sample_unlabeled, prompts),
            [self._model_settings[_PIVOT], self.sampling_settings([prompts])],
            ["score", "warm_up"],
            inputs=lambda: {**self.model_inputs(self.start), **self.server_inputs},
            plan=lambda plan: self.plan_sampling(plan, _PIVOT, self.start, prompts),
        )

    def _evaluation_stage(self) -> Stage:
        recipe, has_judge = self.recipe, self.recipe.judge is not None
        settings = [recipe.tasks, recipe.task_kwargs, recipe.eval_num_responses, *([] if has_judge else ["no judge"])]
        prompts = self._problems.get("test", self._problems["train"].select([0]))
        return (self.judging_stage if has_judge else Stage)(
            "evaluate",
            self._evaluate,
            settings,
            [TRAIN, "pair"],
            inputs=self._evaluation_inputs,
            outputs=[EVALUATION_NAME],
            plan=partial(self.plan_evaluation, problems=prompts),
        )

    def responders(self) -> list[Source]:
        return [self.start, *self._sources]

    def other_inputs(self) -> list[str | None]:
        return [self.recipe.unlabeled_dataset_name, *(source.origin for source in self._sources)]

    @cached_property
    def _scorers(self) -> list[Source]:
        return [self.scorer_for(source) for source in self._sources]

    def _evaluation_inputs(self) -> Inputs:
        test = self._problems.get("test")
        return {
            **self.model_inputs(self.start, self.output_dir),
            "the held-out prompts": digest([vars(self.sampling), None if test is None else digest_rows(test)]),
            "the tasks' files": digest([self._tasks[0].own_files, version("lm_eval")]) if self._tasks else None,
        }

    # The estimate of memory and disk.

    def _plan_sample(self, plan: Plan) -> None:
        for name, (model, _) in self._models.items():
            self.plan_sampling(plan, name, model, self._problems["train"], is_source=name != _PIVOT)

    def _plan_score(self, plan: Plan) -> None:
        length = self.row_length(self._problems["train"], len(self.args._sides))
        for source in (*self._scorers, self.start):  # the survey needs the pivot's scores too
            plan.score(source, length, length.likely * len(self._problems["train"]), source is not self.start)

    def _plan_train(self, plan: Plan) -> None:
        """A prompt gives a pair only if its responses' rewards differ, so the count of rows is not sure."""
        prompts = self._problems["train"]
        count = max(len(prompts) - self._warm_up_count(len(prompts)), 1)
        length = self.row_length(prompts, len(self.args._sides))
        if self._unlabeled_prompts is not None:
            count += len(self._unlabeled_prompts)
            length = max(length, self.row_length(self._unlabeled_prompts, self.recipe.pivot_num_responses))
        self.plan_training(plan, self.args, length, Bounds(1, count))

    # The stages' work.

    def _sample(self, folder: Path) -> None:
        self.sample(self._models, "model", self._problems)

    def _judge(self, folder: Path) -> None:
        for split in self._problems:
            self.save(folder / f"{split}.jsonl", self.judged(self.read("sample", split)))

    def _pair(self, folder: Path) -> None:
        pairs = self._pairs("train")
        if self._unlabeled_prompts is not None:
            require_enough_pairs(len(pairs))
        if self.recipe.warm_up_share and len(pairs) < 2:
            raise ValueError("There is only one pair, and two stages to train. Add prompts, or set `warm_up_share=0`.")
        order = random.Random(self.args.seed).sample(range(len(pairs)), len(pairs))
        boundary = self._warm_up_count(len(pairs))
        for split, part in (("warm_up", order[:boundary]), ("train", order[boundary:])):
            if part:
                self.save(folder / f"{split}.jsonl", pairs.select(part))
        self.say(f"{boundary} pairs are for the warm-up, and {len(pairs) - boundary} for InfiFPO")
        if "test" in (self._given or self._problems):
            try:
                self.save(folder / "test.jsonl", self._pairs("test"))
            except ValueError as error:
                self.say(f"There will be no held-out preference accuracy. {error}")

    def _warm_up_count(self, pairs: int) -> int:
        share, left = self.recipe.warm_up_share, 1 if self._unlabeled_prompts is None else _CALIBRATION_PAIRS
        return max(min(max(round(share * pairs), 1), pairs - left), 0) if share else 0

    def _pairs(self, split: str) -> Dataset:
        if self._given:
            return few_labels.pair_columns(self._given[split])
        pivot = _PIVOT if "chosen_pivot" in self.args._sides else None
        with counted_by_stage(build_ranked_pairs):
            pairs = build_ranked_pairs(self.read("judge", split), pivot=pivot, seed=self.args.seed)
        prompts = len(self._problems[split])
        self.say(f"{len(pairs)} of {prompts} {split} prompts have a better and a worse response, and so give a pair")
        return pairs

    def _score(self, folder: Path) -> None:
        pairs = {split: rows for split in ("train", "test") if (rows := self.read("pair", split)) is not None}
        save_scored(pairs, self._scorers, self.model.model_name_or_path, self.args, folder)
        survey = self._survey(self.model.model_name_or_path)
        if self._unlabeled_prompts is not None:
            if not survey.useful and self._given and not isinstance(pairs["train"][0]["prompt"], str):
                self.say("The pairs were scored as chats. If they are plain text, try `chat_prompts=False`.")
            survey.require_useful()
        self.say(str(survey))

    def _survey(self, pivot: str) -> SourceSurvey:
        """On the pairs and the pivot as the trainer will have them, so that it finds the same."""
        gather_over_ranks(None)  # wait until the scores are written
        args = copy.copy(self.args)
        if quantization := get_quantization_config(self.model):
            args.model_init_kwargs = {**args.model_init_kwargs, "quantization_config": quantization}
        return survey_sources(pivot, None, scored_splits(self.folder("score"))[0], args=args)

    @property
    def _warmed_up(self) -> str | None:
        has_pairs = (self.folder("pair") / "warm_up.jsonl").exists()
        return str(self.folder("warm_up")) if has_pairs else None

    def _sample_unlabeled(self, prompts: Dataset, folder: Path) -> None:
        if self._warmed_up and not (survey := self._survey(self._warmed_up)).useful:
            raise ValueError(
                "After the warm-up, no source predicts the labels beyond what the pivot does, so none can label other "
                f"answers. Set `warm_up_share=0`.\n\n{survey}"
            )
        self.sample({_PIVOT: self._models[_PIVOT]}, "model", {"samples": prompts}, _SAMPLE_UNLABELED)
        answered = few_labels.distinct_answers(self.read(_SAMPLE_UNLABELED, "samples"))
        rows = [row for row in answered if len(row["completions"]) > 1]
        if not rows:
            raise ValueError(
                f"The pivot gave each of the {len(prompts)} unlabelled prompts only one distinct answer, so there is "
                "nothing to rank. Raise `temperature` or `pivot_num_responses`."
            )
        self.save(folder / "train.jsonl", rows)
        self.say(
            f"{len(rows)} of {len(prompts)} unlabelled prompts have different answers to rank; "
            f"{len(prompts) - len(rows)} got the same answer every time, and are left out"
        )

    def _train(self, folder: Path) -> None:
        build = partial(InfiFPOTrainer, self._warmed_up or self.model.model_name_or_path, **self._training_data())
        names = [_PIVOT] if self._given else self._models
        provenance = self.provenance({name: self._models[name][0].origin for name in names}, not self._given)
        share = self.recipe.warm_up_share if self._warmed_up else 0
        with self.trainer(build, self.args) as trainer:
            trainer.set_provenance(details=provenance | {"warm_up_share": share})
            train_and_save(trainer, self.recipe)

    def _training_data(self) -> dict[str, Any]:
        if self._unlabeled_prompts is None:
            train, test = scored_splits(self.folder("score"))
            return {"train_dataset": train, "eval_dataset": test}
        # The trainer runs the useful sources on the pivot's answers. The pairs' scores are in the cache.
        specs = zip(self.recipe.sources(), self._scorers, strict=True)
        return {
            "train_dataset": self.read("pair", "train"),
            "eval_dataset": self.read("pair", "test"),
            "unlabeled_dataset": self.read(_SAMPLE_UNLABELED, "train"),
            "source_models": [replace(s.server, name=s.name) if s.server else spec for spec, s in specs],
        }

    def _evaluate(self, folder: Path) -> None:
        suites: list[Suite] = []
        if (pairs := self.read("pair", "test")) is not None:
            suites.append(Preferences(self.held_out_name, pairs))
        if "test" in self._problems and self.recipe.judge is not None:
            suites.append(self.answers(self._problems["test"]))
        trained = self.source(self.output_dir, "trained")
        place = self.place_for([self.start, trained], self._problems.get("test", self._problems["train"]))
        self.publish(measure([*suites, *self._tasks], self.start, trained, place))
