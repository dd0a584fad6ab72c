"""What every recipe does around its trainer: check, train, evaluate, save and push."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from datasets import IterableDataset
from huggingface_hub import dataset_info
from peft import PeftModel
from torch.distributed.fsdp import FSDPModule
from tqdm.auto import tqdm
from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import HubStrategy
from trl import ModelConfig

from hf_optim.reporting.plot import History
from hf_optim.scoring.architecture import base_model, name_of
from hf_optim.scoring.checkpoints import is_half
from hf_optim.scoring.fingerprint import digest
from hf_optim.scoring.sharding import loading_whole
from hf_optim.scripts.arguments import DataArguments, FusionArguments, RecipeArguments, parse_recipe
from hf_optim.trainers.base import RunMixin
from hf_optim.trainers.identity import Run
from hf_optim.trainers.pushing import upload
from hf_optim.trainers.run_folder import reserved
from hf_optim.utils.folders import existing, occupied
from hf_optim.utils.shards import is_sharded

# A recipe's training log: a bar, and a short line in place of each dictionary of metrics.

# All the others are in trainer_state.json, and go to the trackers.
_SHOWN = (
    *("loss", "rewards/accuracies", "mean_token_accuracy", "grad_norm", "learning_rate"),
    *("eval_loss", "eval_accuracy", "eval_preference_accuracy"),
)


def show_briefly(trainer: Trainer) -> None:
    """With `log_level` info or debug, Transformers' own display stays."""
    if trainer.args.log_level in ("info", "debug"):
        return
    for callback in (ProgressCallback, PrinterCallback):
        trainer.remove_callback(callback)
    if not trainer.args.disable_tqdm:
        trainer.add_callback(_Bars)
    trainer.add_callback(_Lines)


class _Lines(TrainerCallback):
    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **kwargs: Any) -> None:
        best = args.metric_for_best_model and f"eval_{args.metric_for_best_model.removeprefix('eval_')}"
        values = [f"{name} {logs[name]:.4g}" for name in dict.fromkeys((*_SHOWN, best)) if logs.get(name) is not None]
        if values and state.is_world_process_zero and "train_runtime" not in logs:
            tqdm.write(f"Step {state.global_step}: {', '.join(values)}")


class _Bars(ProgressCallback):
    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.current_step = state.global_step
        if state.is_world_process_zero:
            steps = {"total": state.max_steps, "initial": state.global_step, "unit": "step"}
            self.training_bar = tqdm(desc="Training", **steps, dynamic_ncols=True, delay=0, mininterval=1)

    def on_prediction_step(self, *args: Any, **kwargs: Any) -> None:
        super().on_prediction_step(*args, **kwargs)
        if self.prediction_bar is not None:
            self.prediction_bar.set_description_str("Evaluating", refresh=False)

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """A line printed above a bar that is still held back would draw it, and nothing would clear it."""
        self.on_evaluate(args, state, control)


Summary = Callable[[History], str]


def training_command(
    name: str, classes: tuple[type, ...], make_trainer: Callable[..., RunMixin], summary: Summary | None = None
) -> Callable[[list[str]], None]:
    """The `main(argv)` of a recipe whose `make_trainer` takes an instance of each of the `classes`.

    A recipe's own `summary` words the held-out result.
    """

    def main(argv: list[str]) -> None:
        recipe, args, model, *others = parse_recipe(argv, name, classes)
        inputs = [*_data_names(recipe), recipe.eval_dataset_name, getattr(model, "model_name_or_path", None)]
        if isinstance(recipe, FusionArguments):
            inputs += [source["model"] for source in recipe.sources()]
        if isinstance(model, ModelConfig):
            check_export(recipe, args, model)
        with reserved(args, name, _dataset_name(recipe), inputs):
            trainer = make_trainer(recipe, args, model, *others)
            _train_and_export(trainer, recipe, summary)
        trainer.accelerator.end_training()

    return main


def check_export(recipe: RecipeArguments, args: TrainingArguments, model: ModelConfig) -> None:
    """Refuse, before any work, an export that would not load as the trained model."""
    if recipe.merge_adapter and not model.use_peft:
        raise ValueError("`merge_adapter` needs an adapter to merge. Add `use_peft`.")
    if recipe.merge_adapter:
        args.hub_strategy = HubStrategy.END  # an adapter pushed on the way would be applied on top of the merge
        args._merges_adapter = True  # for the estimate of the disk
    folder = Path(args.output_dir)
    full_model = existing(folder, ["model*.safetensors"])
    if model.use_peft and not recipe.merge_adapter and full_model and not args.overwrite_output_dir:
        raise occupied(folder, "a full model, which an adapter would replace", full_model)  # even the same run's


def _train_and_export(trainer: RunMixin, recipe: DataArguments, summary: Summary | None) -> None:
    args, say, run = trainer.args, trainer.accelerator.print, _prepare(trainer, recipe)
    as_adapter = isinstance(trainer.model, PeftModel) and not _merges(recipe)
    if resume_option(args) in (None, True) and trainer._run_folder.is_finished(run, as_adapter):
        say(f"This run is done: its model is in {args.output_dir}. `--resume_from_checkpoint false` trains it again.")
        if args.push_to_hub and trainer.is_world_process_zero():
            upload(args, trainer.hub_model_id)
    else:
        if metrics := train_and_save(trainer, recipe, run):
            history = trainer.state.log_history
            say(summary(history) if summary else _summary(metrics, history))
        else:
            say("Not evaluated: there is no held-out data. Give `eval_dataset_name` or `test_split_size`.")
        say(f"Saved the model and its card to {args.output_dir}")
    if args.push_to_hub:
        say(f"Pushed it to {trainer.hub_model_id}")


def _prepare(trainer: RunMixin, recipe: DataArguments) -> Run:
    if recipe.ignore_bias_buffers:
        masks = [name for name, buffer in trainer.model.named_buffers() if buffer.dtype == torch.bool]
        torch.nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(trainer.model, masks)
    trainer._dataset_name = _dataset_name(recipe)
    if isinstance(trainer.train_dataset, IterableDataset):
        trainer._data_stamp = _data_stamp(recipe)
    # The export aims at the dtype of the user's checkpoint, also where the recipe or an earlier stage made the model.
    trainer._export.start(trainer.model, trainer.args, trainer._origin.get("base_model") or name_of(trainer.model))
    # A demo's file may set it. The summary says what is lacking.
    trainer.args.eval_on_start &= trainer.eval_dataset is not None
    return trainer._identify()


def train_and_save(trainer: RunMixin, recipe: DataArguments, run: Run | None = None) -> dict[str, Any]:
    """Returns the held-out metrics. Unless the config says otherwise, a run goes on from its own last checkpoint."""
    run, resume, folder = run or _prepare(trainer, recipe), resume_option(trainer.args), trainer._run_folder
    checkpoint = folder.last_checkpoint(run) if resume is None else resume and folder.checkpoint_to_resume(resume, run)
    if checkpoint:
        trainer.accelerator.print(f"Going on from {checkpoint}. `--resume_from_checkpoint false` starts afresh.")
    show_briefly(trainer)
    trainer.train(resume_from_checkpoint=checkpoint)
    if not _merges(recipe):  # "after" is measured on the values that are saved, in the arithmetic of "before"
        trainer._export.round(trainer.model, trainer._export.plan(trainer.model))
    metrics = _evaluate(trainer)
    if "eval_loss" in metrics and trainer._divergence is not None:
        trainer._divergence.check_held_out(metrics["eval_loss"], _at_start(trainer.state.log_history).get("eval_loss"))
    if _merges(recipe):
        return _save_merged(trainer) or metrics
    trainer.save_model()  # which pushes, if asked to
    return metrics


def resume_option(args: TrainingArguments) -> str | bool | None:
    """A flag gives true and false as text."""
    resume = args.resume_from_checkpoint
    return {"true": True, "false": False}.get(str(resume).lower(), resume)


def _merges(recipe: DataArguments) -> bool:
    return isinstance(recipe, RecipeArguments) and recipe.merge_adapter


def _data_names(recipe: DataArguments) -> list[str]:
    return [part.path for part in recipe.datasets] or [recipe.dataset_name] * bool(recipe.dataset_name)


def _dataset_name(recipe: DataArguments) -> str | None:
    return " + ".join(_data_names(recipe)) or None


def _data_stamp(recipe: DataArguments) -> str | None:
    """For a stream that is too long to compare: its files' sizes and times, or its commit on the Hub."""
    stamps: list[Any] = []
    for name in _data_names(recipe):
        path = Path(name).expanduser()
        if path.exists():
            files = sorted(file for file in (path, *path.rglob("*")) if file.is_file())
            stamps.append([(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files])
            continue
        try:
            stamps.append(dataset_info(name).sha)
        except Exception:  # then the stream is unknown, and only a run that is told to resumes
            return None
    parts = [vars(part) for part in recipe.datasets]
    if any(part.get("data_files") or part.get("data_dir") for part in parts):  # these may lie anywhere
        return None
    return digest([stamps, parts, recipe.dataset_config, recipe.dataset_train_split, recipe.dataset_columns])


def _at_start(history: History) -> Mapping[str, Any]:
    return next((entry for entry in history if entry["step"] == 0 and "eval_loss" in entry), {})


def _evaluate(trainer: RunMixin) -> dict[str, Any]:
    return {} if trainer.eval_dataset is None else trainer.evaluate()


def _save_merged(trainer: RunMixin) -> dict[str, Any]:
    """Keep the adapter in `adapter/`, and save the merged model. Returns its metrics, if rounding has changed them."""
    folder, model = Path(trainer.args.output_dir, "adapter"), trainer.model
    metrics: dict[str, Any] = {}
    trainer.save_model(str(folder), _internal_call=True)
    # Merging into 4 or 8 bits would round most of the adapter away.
    reloads = getattr(base_model(model), "is_quantized", False) or is_sharded(model) or trainer.is_deepspeed_enabled
    if reloads and not trainer.args.should_save:
        return metrics
    if reloads:
        model = PeftModel.from_pretrained(_reloaded_base(trainer), folder, torch_device="cpu")
    plan = trainer._export.plan_merge(model, is_measured=not reloads)
    merges_early = is_half(plan.dtype) and not reloads  # to evaluate what rounding leaves of the adapter
    if merges_early:
        model.merge_adapter()
        trainer._export.round(model, plan)
        metrics = _evaluate(trainer)
    if not trainer.args.should_save:
        return metrics
    if not is_half(plan.dtype) and is_half(base_model(model).dtype):  # the device may not hold twice the weights
        model.to("cpu", plan.dtype).load_adapter(folder, model.active_adapter, torch_device="cpu")
    trainer.model = model.unload() if merges_early else model.merge_and_unload()
    trainer.is_deepspeed_enabled = False
    trainer.save_model()
    return metrics


def _reloaded_base(trainer: RunMixin) -> Any:
    """Whole and unquantised, on the CPU, and in half precision if it was trained or stored so."""
    base = base_model(trainer.model)
    options = {**trainer.args.model_init_kwargs, "trust_remote_code": trainer.args.trust_remote_code}
    options.pop("quantization_config", None)
    if options.get("dtype") in (None, "float32"):
        options["dtype"] = "auto"
    model_class = next(kind for kind in type(base).__mro__ if not issubclass(kind, FSDPModule))
    with loading_whole():
        return model_class.from_pretrained(base.name_or_path, **options)  # type: ignore[attr-defined]


def _summary(metrics: dict[str, Any], history: History) -> str:
    at_start = _at_start(history)

    def change(name: str, form: str, before: float | None) -> str:
        return f"{metrics[name]:{form}}" if before is None else f"{before:{form}} before, {metrics[name]:{form}} after"

    if "eval_accuracy" in metrics:
        return f"Held-out accuracy: {change('eval_accuracy', '.1%', at_start.get('eval_accuracy'))}"
    if "eval_preference_accuracy" in metrics:
        before = metrics["eval_reference_preference_accuracy"]
        return f"Held-out preference accuracy: {change('eval_preference_accuracy', '.1%', before)}"
    accuracy = metrics.get("eval_rewards/accuracies")
    agreement = "" if accuracy is None else f"; {accuracy:.1%} of the rewards have their label's sign"
    return f"Held-out loss: {change('eval_loss', '.4f', at_start.get('eval_loss'))}{agreement}"
