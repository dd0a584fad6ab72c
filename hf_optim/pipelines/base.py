"""What the pipelines share: the stages that sample, judge, fine-tune and push."""

import copy
import heapq
import logging
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

from accelerate.state import AcceleratorState
from datasets import Dataset
from huggingface_hub import create_branch
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from transformers.trainer_utils import HubStrategy
from trl import ModelConfig, SFTConfig, get_peft_config, get_quantization_config

from hf_optim.data.columns import unfinished_among
from hf_optim.pipelines.arguments import PipelineArguments, PipelineResult
from hf_optim.pipelines.stages import STAGES_FOLDER, TRAIN, Inputs, Stage, Stages, read_rows, save_rows
from hf_optim.reporting.card import label, publish_evaluation
from hf_optim.reporting.results import EVALUATION_NAME, Evaluation, Result
from hf_optim.reporting.suites import Answers, Workplace
from hf_optim.scoring.architecture import context_length
from hf_optim.scoring.fingerprint import digest, digest_files, digest_rows
from hf_optim.scoring.rendering import Encoder, Example, template_kwargs_of
from hf_optim.scoring.server import Server
from hf_optim.scoring.sources import ServedSource, Source, SourceModel
from hf_optim.scripts.arguments import RecipeArguments, check_keys, keys_of
from hf_optim.scripts.splits import given_or_loaded, load_splits
from hf_optim.scripts.training import check_export, train_and_save
from hf_optim.synthesis.decoding import Sampling
from hf_optim.synthesis.judging import MATH, run_judge
from hf_optim.synthesis.named_judges import LAST_NUMBER, NamedJudge, check_plain_numbers
from hf_optim.synthesis.problems import PromptArguments, as_problems, with_readable_answers
from hf_optim.synthesis.sampling import Sampler
from hf_optim.synthesis.server import request_settings, served_weights
from hf_optim.synthesis.work import check_text, shaped_like, stored
from hf_optim.trainers.arguments import as_mapping, is_set
from hf_optim.trainers.base import RunMixin
from hf_optim.trainers.checkpoints import save_on_every_disk
from hf_optim.trainers.checks import check_adapter
from hf_optim.trainers.fit.memory import Bounds
from hf_optim.trainers.fit.plan import Plan
from hf_optim.trainers.identity import changed_settings, former_defaults
from hf_optim.trainers.preference.config import PreferenceConfig
from hf_optim.trainers.pushing import check_hub_access, upload
from hf_optim.trainers.sft import SupervisedConfig, SupervisedTrainer
from hf_optim.utils.cache import cache_root
from hf_optim.utils.options import COUNT, NOT_NEGATIVE
from hf_optim.utils.ranks import gather_over_ranks

Trainer = TypeVar("Trainer", bound=RunMixin)

WEIGHT_FILES = ("*.safetensors", "config.json", "adapter_config.json")
_TEXT_FILES = ("*config.json", "tokenizer.*", "*tokens*.json", "vocab.*", "merges.txt", "*.jinja", "*/*.jinja")
# A server's samples wait here until their stage is done, so that only this run can resume from them.
_SERVED = "_served"
# What the supervised stage takes from the main one: all that concerns the machine, and not the method.
_SHARED_WITH_SFT = (
    *("per_device_train_batch_size", "gradient_accumulation_steps", "max_length", "seed", "data_seed", "use_cpu"),
    *("bf16", "fp16", "tf32", "activation_checkpointing", "gradient_checkpointing", "model_init_kwargs", "fsdp"),
    *("fsdp_config", "deepspeed", "ddp_backend", "ddp_timeout", "trust_remote_code", "report_to", "logging_steps"),
    *("disable_tqdm", "save_steps", "save_total_limit", "save_on_each_node", "optim", "optimizer", "optimizer_kwargs"),
    *("logging_strategy", "check_fit"),
)


@dataclass
class _GradedOnce(Answers):
    """Judged as the training samples are. A second table reuses a model's grades, as a judge may be costly."""

    judged: Callable[[Dataset], Dataset] = field(kw_only=True)
    _graded: dict[str, Dataset] = field(default_factory=dict, init=False)

    def graded(self, model: Source, place: Workplace) -> Dataset:
        if model.name not in self._graded:
            samples = self._prepared(model).draw(self.num_responses, place.batch_size, place.cache_dir, place.device)
            self._graded[model.name] = self.judged(samples)
        return self._graded[model.name]


class Pipeline:
    """Its constructor checks all that can be checked without loading a model."""

    def __init__(
        self, model: str | os.PathLike[str] | ModelConfig, args: PreferenceConfig, recipe: PipelineArguments
    ) -> None:
        if not isinstance(model, ModelConfig):
            model = ModelConfig(os.fspath(model))
        # The stages change these, and a second call with the caller's own must be the same run.
        recipe, args = copy.copy(recipe), copy.copy(args)
        args.accelerator_config = copy.copy(args.accelerator_config)
        loading = {
            "revision": model.model_revision,
            "attn_implementation": model.attn_implementation,
            "dtype": model.dtype,
        }
        args.model_init_kwargs = loading | as_mapping("model_init_kwargs", args.model_init_kwargs)
        self.recipe, self.args, self.model = recipe, args, model
        self.output_dir = Path(args.output_dir)
        for name, value in vars(recipe).items():
            if name.endswith(("batch_size", "num_responses")):
                COUNT.check(name, value)
        recipe.refuse_streaming("Sampling reads all the prompts")
        if args.hub_strategy not in (HubStrategy.EVERY_SAVE, HubStrategy.END):
            raise ValueError("A pipeline pushes once, in its last stage. Remove `hub_strategy`.")
        # An adapter's base would be a stage's model, which nobody else has.
        recipe.merge_adapter = recipe.merge_adapter or model.use_peft
        check_adapter(model.model_name_or_path, get_peft_config(model), get_quantization_config(model))
        check_export(recipe, args, model)
        save_on_every_disk(args)
        self.sampling = Sampling(recipe.temperature, recipe.top_p, recipe.top_k, recipe.max_new_tokens, args.seed)
        cache_dir = cache_root(args.cache_dir, outside=args.output_dir if args.push_to_hub else None)
        self.place = Workplace(cache_dir, args.device, recipe.sampling_batch_size)
        self.start = self.source(model.model_name_or_path, revision=model.model_revision)
        self._inherited: set[str] = set()
        self._servers = {
            name: _server(name, options) for name, options in as_mapping("servers", recipe.servers).items()
        }
        identities = [(server.base_url, str(request_settings(server))) for server in self._servers.values()]
        if len(set(identities)) < len(identities):
            raise ValueError("Two `servers` have the same `base_url` and `model`. Serve each under its own name.")

    @cached_property
    def judge(self) -> NamedJudge:
        """Built on first use: a run on labelled pairs has none, and so needs no extra for the default one."""
        return NamedJudge(self.recipe.judge, self.args.trust_remote_code)

    def stages(self) -> list[Stage]:
        raise NotImplementedError

    def responders(self) -> list[Source]:
        """The models whose chat templates say how the responses mark their reasoning."""
        return [self.start]

    def other_inputs(self) -> list[str | None]:
        """The pipeline's own models and data, which `output_dir` must not hold."""
        raise NotImplementedError

    def run(self) -> PipelineResult:
        args, recipe, stages = self.args, self.recipe, self.stages()
        if args.push_to_hub:
            if self.is_asked_for("push"):
                args.hub_model_id = gather_over_ranks(check_hub_access(args))[0]
            args.push_to_hub = False  # not the trainer, but the last stage pushes, once the card has the results
            destination = [args.hub_model_id, args.hub_revision]
            stages.append(Stage("push", self._push, destination, [TRAIN, stages[-1].name], inputs=self._pushed_files))
        unset_hf_deepspeed_config()  # or ZeRO-3 would split the models that sample, judge and are evaluated
        judge = self.judge.model.origin if recipe.judge is not None and self.judge.model else None
        reads = [self.start.origin, judge, recipe.dataset_name, recipe.eval_dataset_name, *self.other_inputs()]
        runner = Stages(stages, self.output_dir, args.should_save, args.overwrite_output_dir, self.say)
        self._inherit_defaults(runner.noted_inputs(TRAIN))
        worked = runner.run(recipe.stages, reads, Plan(args) if args.check_fit else None)

        evaluation, file = Evaluation(""), self.output_dir / EVALUATION_NAME
        evaluates = self.is_asked_for("evaluate") and any(stage.name == "evaluate" for stage in stages)
        if evaluates and file.exists():  # a host that saves nothing may lack it
            evaluation = Evaluation.load(file)
        has_model = self.is_asked_for(TRAIN)
        return PipelineResult(self.output_dir, worked, evaluation.results, evaluation.by_difficulty, has_model)

    def _inherit_defaults(self, noted: Inputs | None) -> None:
        """A `train` stage that began before a default changed has not noted that option, and keeps the former one."""
        for name, value in former_defaults(self.args).items():
            is_open = not is_set(self.args, name) or getattr(self.args, name) == value
            if noted is not None and noted.get(f"`{name}`") is None and is_open:
                self.say(f"This folder keeps `{name}={value!r}`, the default when its training began.")
                setattr(self.args, name, value)
                self._inherited.add(name)

    def is_asked_for(self, stage: str) -> bool:
        return not self.recipe.stages or stage in self.recipe.stages

    def say(self, text: str) -> None:
        """A line of progress."""
        if self.args.process_index == 0:
            print(text, flush=True)

    def folder(self, stage: str) -> Path:
        return self.output_dir / STAGES_FOLDER / stage

    def source(self, model: str | Path, name: str | None = None, **options: Any) -> Source:
        options["trust_remote_code"] = self.args.trust_remote_code
        return Source.of(SourceModel(str(model), name=name, model_init_kwargs=options))

    def splits(self, train: Dataset | None, test: Dataset | None) -> dict[str, Dataset]:
        """The rows that were passed, or else those that are named."""
        train, test = given_or_loaded(
            self.recipe, train, test, partial(load_splits, self.recipe, self.args.seed, feedback=False)
        )
        return {"train": train} if test is None else {"train": train, "test": test}

    def load_problems(
        self, train: Dataset | None, test: Dataset | None, drop_choices: bool = False
    ) -> dict[str, Dataset]:
        """The checked prompts of each split."""
        return {
            split: self.for_judging(self.as_problems(rows, split), split, drop_choices)
            for split, rows in self.splits(train, test).items()
        }

    def as_problems(self, rows: Dataset, split: str) -> Dataset:
        return as_problems(rows, f"the {split} data", self.recipe, self.start.tokenizer)

    def for_judging(self, problems: Dataset, split: str, drop_choices: bool = False) -> Dataset:
        """The problems that the judge can grade. Refuses one that the first model cannot answer."""
        name = f"the {split} data"
        if self.judge.judge == MATH:
            problems = with_readable_answers(problems, name, drop_choices)
        elif self.recipe.judge == LAST_NUMBER:
            check_plain_numbers(problems, name)
        Sampler(self.start, problems, self.sampling)
        return problems

    def check_servers(self, names: list[str]) -> None:
        if unknown := [name for name in self._servers if name not in names]:
            raise ValueError(
                f"`servers` names {unknown[0]!r}, but the models that are sampled are {names}. Name one of those."
            )

    def sample_on_their_servers(self, sources: Iterable[Source]) -> None:
        for source in sources:
            if source.server is not None:
                if source.name in self._servers:
                    raise ValueError(f"The source {source.name!r} is a server already. Remove it from `servers`.")
                self._servers[source.name] = source.server

    def scorer_for(self, source: Source) -> Source:
        """A source that is sampled on a server also scores there, if that server can."""
        server = self._servers.get(source.name)
        if server is None or source.server is not None:
            return source
        reading = {"processing_class": source.tokenizer, "chat_template_kwargs": source.template_kwargs}
        try:
            served = ServedSource(replace(server, **reading), source.name)
        except (ValueError, ConnectionError) as error:
            self.say(f"{source.name} will be loaded to score here, as its server cannot score: {error}")
            return source
        self.say(f"{source.name} will score on its server")
        return served

    # What a stage depends on. These values are in stored keys, so they must not change.

    def sampling_settings(self, problems: Iterable[Dataset]) -> list[Any]:
        served = {name: request_settings(server) for name, server in self._servers.items()}
        return [vars(self.sampling), served, [digest_rows(rows) for rows in problems]]

    def model_inputs(self, *models: Source | Path) -> Inputs:
        """What these models bring beside their weights. A path is that of a model which a stage makes."""
        inputs = {}
        for model in models:
            if isinstance(model, Source):
                name, value = model.name, model.text_key
            else:
                name = "the trained model" if model == self.output_dir else f"the stage {model.name}"
                files = {file for pattern in _TEXT_FILES for file in model.glob(pattern)}
                value = digest_files(file for file in files if not file.parent.match("checkpoint-*"))
            inputs[f"the tokenizer, chat template, generation config or code of {name}"] = value
        return inputs

    @cached_property
    def server_inputs(self) -> Inputs:
        inputs: dict[str, str | None] = {}
        for name, server in self._servers.items():
            inputs[f"the address of the server of {name}"] = digest(server.base_url.rstrip("/"))
            inputs[f"the weights on the server of {name}"] = served_weights(server)
        return inputs

    def judging_stage(self, name: str, *args: Any, inputs: Callable[[], Inputs] = dict, **options: Any) -> Stage:
        """A stage that calls the judge, and so depends on all that the judge does."""
        own = {**(self.model_inputs(self.judge.model) if self.judge.model else {}), **self.judge.inputs}
        is_training = (self.output_dir / STAGES_FOLDER / f"{TRAIN}.json").exists()
        if name == "judge" and self.recipe.judge == MATH and is_training and not self.args.overwrite_output_dir:
            own = {}  # an upgrade may change verdicts, and a run must go on with the pairs that it began to train on
        return Stage(name, *args, inputs=lambda: {**inputs(), **own}, watch=self.judge.watch, **options)

    def training_settings(self, args: Any) -> list[Any]:
        former = former_defaults(args)  # stored keys leave these out too; `training_inputs` tells them from today's
        changed = {k: v for k, v in changed_settings(args).items() if k not in former or v != former[k]}
        if isinstance(args, SFTConfig):  # stored keys leave out TRL's default length, and ours differs from it
            changed["max_length"] = args.max_length
            changed = {k: v for k, v in sorted(changed.items()) if (k, v) != ("max_length", SFTConfig.max_length)}
        settings = [changed, changed_settings(self.model), self.start.fingerprint]
        return [*settings, args.export_dtype] if args.export_dtype else settings

    def training_inputs(self, args: Any, *models: Source | Path) -> Inputs:
        """Also the files that a setting names, such as `chat_template_path` or `deepspeed`."""
        named = {name: value for name, value in changed_settings(args).items() if isinstance(value, str)}
        files = {name: Path(value) for name, value in named.items() if os.path.isfile(value)}  # noqa: PTH113
        return {
            **self.model_inputs(*models),
            **{f"the file `{name}`": digest_files([file]) for name, file in files.items()},
            **{f"`{n}`": None if n in self._inherited else digest(getattr(args, n)) for n in former_defaults(args)},
        }

    def has_cached_samples(self, models: Iterable[Source], problems: Dataset) -> bool:
        keys = (Sampler(model, problems.select([0]), self.sampling).fingerprint for model in models)
        return not self._servers and all(any(self.place.cache_dir.glob(f"samples/v*/{key}/**/*.log")) for key in keys)

    # The stages' work.

    def sample(
        self,
        models: Mapping[str, tuple[Source, int]],
        column: str,
        problems: Mapping[str, Dataset],
        stage: str = "sample",
    ) -> None:
        """Each model's responses to each split, with its name in `column`."""
        for split, rows in problems.items():
            drawn = {}
            for name, (model, count) in models.items():
                sampler = Sampler(self._servers.get(name, model), rows, self.sampling)
                cache_dir = self.folder(_SERVED) if name in self._servers else self.place.cache_dir
                batch_size = self.batch_size(name, model, count, rows)
                drawn[name] = sampler.draw(count, batch_size, cache_dir, self.place.device, keep_served=True)
            named = ({**row, column: name} for name, samples in drawn.items() for row in samples)
            self.save(self.folder(stage) / f"{split}.jsonl", named)
        gather_over_ranks(None)  # wait until every rank has read the served samples
        if self.args.should_save:
            shutil.rmtree(self.folder(_SERVED), ignore_errors=True)

    def provenance(self, writers: Mapping[str, str | None], is_judged: bool = True) -> dict[str, Any]:
        """For the card: who wrote the training text, by name and origin, and who judged it. No address is kept."""
        served = {name: label(server.model) for name, server in self._servers.items()}
        return {
            "base_model": self.start.origin,
            "writers": [{"name": name, "model": model, "served": served.get(name)} for name, model in writers.items()],
            "judge": self.judge.provenance if is_judged else None,
        }

    def judged(self, samples: Dataset) -> Dataset:
        place, size = self.place, self.recipe.judging_batch_size
        marks = [model.encoder.marks for model in self.responders()] if self.recipe.judge == MATH else []
        judged = run_judge(self.judge.judge, samples, size, place.cache_dir, place.device, marks=marks)
        if unjudged := sum(reward is None for reward in judged["reward"]):
            self.say(f"{unjudged} of {len(judged)} responses are unjudged, and are in no pair and no figure")
        return judged

    def save(self, file: Path, rows: Iterable[dict[str, Any]]) -> None:
        if self.args.should_save:
            save_rows(file, rows)

    def read(self, stage: str, split: str) -> Dataset | None:
        file = self.folder(stage) / f"{split}.jsonl"
        return read_rows(file) if file.exists() else None

    def sft_config(self, stage: str, **defaults: Any) -> SupervisedConfig:
        given, known = as_mapping("sft_kwargs", self.recipe.sft_kwargs), keys_of((SupervisedConfig,))
        check_keys(given, known, "`sft_kwargs`", lister="hf-optim sft")
        if reserved := sorted({"output_dir", "push_to_hub"} & set(given)):
            raise ValueError(f"`sft_kwargs` cannot set `{reserved[0]}`. Remove it.")
        NOT_NEGATIVE.check("sft_kwargs.learning_rate", given.get("learning_rate", 0))
        shared = {name: getattr(self.args, name) for name in _SHARED_WITH_SFT if name in known}
        shared["save_strategy"] = "no" if self.args.save_strategy == "best" else self.args.save_strategy
        return SupervisedConfig(**{**shared, **defaults, **given, "output_dir": str(self.folder(stage))})

    def sft_rows(self, rows: Dataset, column: str, encoder: Encoder) -> Dataset:
        """Tokenised as the main stage does it, with the loss on the answers alone."""
        encoded = []
        for index, row in enumerate(rows):
            check_text(row[column], column, index, may_be_empty=True)
            texts = [shaped_like(row["prompt"], row[column])]
            example = Example(row["prompt"], texts, template_kwargs_of(row), unfinished_among(row, [column]))
            prompt, (answer,) = encoder.encode(example)
            encoded.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
        return stored(encoded)

    def fine_tune(self, args: SupervisedConfig, rows: Dataset, merge_adapter: bool) -> None:
        build = partial(SupervisedTrainer, self.model.model_name_or_path, train_dataset=rows)
        merges = merge_adapter and self.model.use_peft
        with self.trainer(build, args) as trainer:
            train_and_save(trainer, RecipeArguments(dataset_name=self.recipe.dataset_name, merge_adapter=merges))
        if args.should_save:
            for checkpoint in Path(args.output_dir).glob("checkpoint-*"):
                shutil.rmtree(checkpoint, ignore_errors=True)

    @contextmanager
    def trainer(self, build: Callable[..., Trainer], args: Any) -> Iterator[Trainer]:
        """A stage's trainer, which starts as if it were the process's first, and leaves nothing on the device."""
        # Accelerate would keep the last trainer's FSDP plugin, and refuse a second one for DeepSpeed.
        AcceleratorState._reset_state()
        if args.deepspeed_plugin is not None:
            args.deepspeed_plugin.set_deepspeed_weakref()  # so that ZeRO-3 splits the model as it loads
        trainer = build(args=args, **self.adapter_options())
        yield trainer
        trainer.accelerator.free_memory()  # DeepSpeed's hooks would keep its engine alive
        unset_hf_deepspeed_config()

    def adapter_options(self) -> dict[str, Any]:
        return {"peft_config": get_peft_config(self.model), "quantization_config": get_quantization_config(self.model)}

    @property
    def held_out_name(self) -> str:
        return f"{label(self.recipe.eval_dataset_name or self.recipe.dataset_name)} (held out)"

    def answers(self, problems: Dataset) -> Answers:
        recipe, name = self.recipe, self.held_out_name
        prompting = {entry.name: getattr(recipe, entry.name) for entry in fields(PromptArguments)}
        return _GradedOnce(
            name, problems, self.sampling, recipe.eval_num_responses, self.judge.judge, prompting, judged=self.judged
        )

    def publish(self, results: list[Result], by_difficulty: list[dict[str, Any]] | None = None) -> None:
        if self.args.should_save:
            evaluation = Evaluation.of(self.output_dir)
            measured = {result.dataset for result in results}  # an earlier judge may have given other metrics
            evaluation.results = [result for result in evaluation.results if result.dataset not in measured]
            evaluation.add(results)
            evaluation.by_difficulty = by_difficulty or []
            publish_evaluation(self.output_dir, evaluation)

    def _pushed_files(self) -> Inputs:
        files = (file for file in self.output_dir.glob("[!_.]*") if file.is_file() and file.suffix != ".safetensors")
        return {"the card, or another file beside the weights": digest_files(files)}

    def _push(self, folder: Path) -> None:
        args = self.args
        if args.process_index == 0:
            if args.hub_revision:
                create_branch(args.hub_model_id, branch=args.hub_revision, token=args.hub_token, exist_ok=True)
            upload(args, args.hub_model_id)
            self.say(f"Pushed {self.output_dir} to {args.hub_model_id}")

    # The estimate of memory and disk, which comes before the first stage.

    def response_length(self, model: Source, problems: Dataset) -> Bounds:
        """The tokens of the longest prompt with its response, which may be empty or run to `max_new_tokens`."""
        prompts = heapq.nlargest(8, problems["prompt"], key=lambda prompt: len(str(prompt)))
        longest = max(len(model.encoder.prompt_ids(Example(prompt, []))) for prompt in prompts)
        return Bounds(longest, min(longest + self.sampling.max_new_tokens, context_length(model.config) or 2**62))

    def plan_sampling(self, plan: Plan, name: str, model: Source, problems: Dataset, is_source: bool = False) -> None:
        """`model` is the one that is sampled under `name`, or has its shape if that is yet to be trained."""
        if name not in self._servers:
            key = Sampler(model, problems.select([0]), self.sampling).fingerprint
            length = self.response_length(model, problems)
            plan.sample(model, length, self.place.batch_size, key, can_quantise=is_source)

    def batch_size(self, name: str, model: Source, count: int, problems: Dataset) -> int:
        """`sampling_batch_size`, or what fits: one long response makes every row of the cache as long."""
        most = self.place.batch_size
        if name in self._servers or not self.args.check_fit:
            return most
        size = Plan(self.args).sample(model, self.response_length(model, problems), most)
        if size < min(most, count * len(problems)):
            self.say(f"{name} samples {size} responses at a time, as more might not fit")
        return size

    def place_for(self, models: Iterable[Source], problems: Dataset) -> Workplace:
        """For evaluating these. They are compared in one dtype, so the widest sets the batch size."""
        sizes = [self.batch_size(f"The {m.name} model", m, self.recipe.eval_num_responses, problems) for m in models]
        return replace(self.place, batch_size=min(sizes))

    def plan_judging(self, plan: Plan, problems: Dataset) -> None:
        if self.judge.model:
            plan.judge(self.judge.model, self.response_length(self.start, problems), self.recipe.judging_batch_size)

    def plan_training(self, plan: Plan, args: Any, length: Bounds, rows: Bounds, whole: bool = True) -> None:
        """Of a model with the first one's shape, on rows of `length` tokens. The export is `whole`, or an adapter."""
        name = self.model.model_name_or_path
        if shape := plan.policy(name, **self.adapter_options()):
            plan.export(shape, args.output_dir, whole)
            tokens = Bounds(length.least, length.likely * min(args.per_device_train_batch_size, rows.likely))
            plan.train(name, shape, tokens, rows, args=args, is_temporary=args is not self.args)

    def row_length(self, problems: Dataset, completions: int) -> Bounds:
        """Of the rows that samples will become. Any prompt may fail to give one, so no length is sure."""
        longest = self.response_length(self.start, problems)
        return Bounds(0, completions * min(longest.likely, self.args.max_length or longest.likely))

    def plan_evaluation(self, plan: Plan, problems: Dataset) -> None:
        if not any(job.title.endswith(f"from {self.start.name}") for job in plan.jobs):
            plan.sample(self.start, self.response_length(self.start, problems), self.place.batch_size)


@contextmanager
def counted_by_stage(build_pairs: Callable[..., Dataset]) -> Iterator[None]:
    """Some prompts give no pair in every run. The stage prints their count with its result, in place of a warning."""

    def is_shown(record: logging.LogRecord) -> bool:
        return "no pair" not in str(record.msg)

    library = logging.getLogger(build_pairs.__module__)
    library.addFilter(is_shown)
    try:
        yield
    finally:
        library.removeFilter(is_shown)


def _server(name: str, options: Any) -> Server:
    try:
        return Server(**options)
    except TypeError as error:
        keys = [entry.name for entry in fields(Server)]
        raise ValueError(
            f"The server of {name!r} must be a mapping with `base_url` and `model`. The allowed keys are {keys}. "
            f"Cause: {error}"
        ) from error
