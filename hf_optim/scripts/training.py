"""What a training recipe does around its trainer: guard the folder, resume, and report."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from datasets import IterableDataset
from huggingface_hub import dataset_info
from tqdm.auto import tqdm
from transformers import PrinterCallback, ProgressCallback, TrainerCallback, TrainingArguments
from transformers.trainer_utils import HubStrategy
from trl import ModelConfig

from hf_optim.reporting.plot import History
from hf_optim.scoring.architecture import name_of
from hf_optim.scoring.fingerprint import digest
from hf_optim.scripts.arguments import DataArguments, FusionArguments, RecipeArguments
from hf_optim.scripts.retained import RetainedArguments
from hf_optim.trainers.base import RunMixin
from hf_optim.trainers.pushing import upload
from hf_optim.trainers.run_folder import reserved
from hf_optim.utils.folders import existing, occupied

# The metrics in a step's line. All the others are in trainer_state.json, and go to the trackers.
_SHOWN = (
    *("loss", "rewards/accuracies", "mean_token_accuracy", "kl", "grad_norm", "learning_rate"),
    *("eval_loss", "eval_accuracy", "eval_preference_accuracy"),
)


@contextmanager
def reserve_output_dir(
    method: str, script_args: DataArguments, training_args: TrainingArguments, model_args: ModelConfig | None = None
) -> Iterator[None]:
    """Keep other processes out of `output_dir`, and refuse it before anything is loaded if it holds another run.

    The trainer checks again, and more closely, when it trains and saves. This also refuses a `merge_adapter` that
    cannot work.

    Args:
        method: The trainer's name in a run's record, which is that of its recipe, such as `"dpo"`.
    """
    inputs = [*_data_names(script_args), script_args.eval_dataset_name]
    if isinstance(script_args, FusionArguments):
        inputs += [script_args.unlabeled_dataset_name, *(source["model"] for source in script_args.sources())]
    if isinstance(script_args, RetainedArguments):
        inputs.append(script_args.retained_dataset_name)
    if model_args is not None:
        inputs.append(model_args.model_name_or_path)
        check_export(script_args, training_args, model_args)
    with reserved(training_args, method, _dataset_name(script_args), inputs):
        yield


def check_export(script_args: DataArguments, args: TrainingArguments, model_args: ModelConfig) -> None:
    """Refuse, before any work, an export that would not load as the trained model."""
    if _merges(script_args):
        if not model_args.use_peft:
            raise ValueError("`merge_adapter` needs an adapter to merge. Add `use_peft`.")
        args.hub_strategy = HubStrategy.END  # an adapter pushed on the way would be applied on top of the merge
        args._merges_adapter = True
    elif model_args.use_peft and not args.overwrite_output_dir:
        folder = Path(args.output_dir)
        if full_model := existing(folder, ["model*.safetensors"]):  # even the same run's
            raise occupied(folder, "a full model, which an adapter would replace", full_model)


def prepare_trainer(trainer: RunMixin, script_args: DataArguments) -> None:
    """Give the trainer what only the script's arguments know, such as the data's name, and shorten its log.

    With a `log_level` of info or debug, Transformers' own log stays.
    """
    args, is_stream = trainer.args, isinstance(trainer.train_dataset, IterableDataset)
    trainer.set_provenance(
        dataset_name=_dataset_name(script_args),
        data_version=_data_version(script_args) if is_stream else None,
        checkpoint=name_of(trainer.model),
    )
    if script_args.ignore_bias_buffers:  # as in TRL's scripts
        masks = [name for name, buffer in trainer.model.named_buffers() if buffer.dtype == torch.bool]
        torch.nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(trainer.model, masks)
    if trainer.eval_dataset is None:  # a demo's file may set it, and the summary says what is missing
        args.eval_on_start = False
    if args.log_level not in ("info", "debug"):
        trainer.remove_callback(ProgressCallback)
        trainer.remove_callback(PrinterCallback)
        if not args.disable_tqdm:
            trainer.add_callback(_Bars)
        trainer.add_callback(_Lines)


def is_done(trainer: RunMixin, script_args: DataArguments) -> bool:
    """Whether `output_dir` holds this run's final model, and `resume_from_checkpoint` does not ask to train again."""
    return resume_option(trainer.args) in (None, True) and trainer.is_finished(merged=_merges(script_args))


def checkpoint_to_resume(trainer: RunMixin) -> Path | None:
    """The checkpoint that the config's `resume_from_checkpoint` asks for; by default this run's last, if it has one."""
    checkpoint = trainer.find_checkpoint(resume_option(trainer.args))
    if checkpoint is not None:
        trainer.accelerator.print(f"Going on from {checkpoint}. `--resume_from_checkpoint false` starts afresh.")
    return checkpoint


def resume_option(args: TrainingArguments) -> str | bool | None:
    """A flag gives true and false as text."""
    resume = args.resume_from_checkpoint
    return {"true": True, "false": False}.get(str(resume).lower(), resume)


def push_saved_model(trainer: RunMixin) -> None:
    """Upload `output_dir` as it is. `trainer.push_to_hub` would first save the model in memory."""
    if trainer.is_world_process_zero():
        upload(trainer.args, trainer.hub_model_id)


def print_summary(trainer: RunMixin, describe: Callable[[History], str] | None = None) -> None:
    """Print the held-out result, and where the model is. A trainer that took no step is reported as done.

    Args:
        describe: Puts the result into words, given `trainer.state.log_history`.
    """
    args, say = trainer.args, trainer.accelerator.print
    if trainer.state.global_step == 0:
        say(f"This run is done: its model is in {args.output_dir}. `--resume_from_checkpoint false` trains it again.")
    else:
        if trainer.eval_dataset is None:
            say("Not evaluated: there is no held-out data. Give `eval_dataset_name` or `test_split_size`.")
        else:
            say((describe or _describe)(trainer.state.log_history))
        say(f"Saved the model and its card to {args.output_dir}")
    if args.push_to_hub:
        say(f"Pushed it to {trainer.hub_model_id}")


def train_and_save(trainer: RunMixin, script_args: DataArguments) -> None:
    """A recipe's steps in one call, for a stage of a pipeline."""
    prepare_trainer(trainer, script_args)
    trainer.train(resume_from_checkpoint=checkpoint_to_resume(trainer))
    if not _merges(script_args):
        trainer.round_for_export()
    if trainer.eval_dataset is not None:
        trainer.evaluate()
    if _merges(script_args):
        trainer.merge_adapter()
    trainer.save_model()


def _merges(script_args: DataArguments) -> bool:
    return isinstance(script_args, RecipeArguments) and script_args.merge_adapter


def _data_names(script_args: DataArguments) -> list[str]:
    if script_args.datasets:
        return [part.path for part in script_args.datasets]
    return [script_args.dataset_name] if script_args.dataset_name else []


def _dataset_name(script_args: DataArguments) -> str | None:
    return " + ".join(_data_names(script_args)) or None


def _data_version(script_args: DataArguments) -> str | None:
    """A digest of the files' sizes and times, or of the commit on the Hub. None if these cannot be known."""
    parts = [vars(part) for part in script_args.datasets]
    if any(part.get("data_files") or part.get("data_dir") for part in parts):  # these may lie anywhere
        return None
    stamps: list[Any] = []
    for name in _data_names(script_args):
        path = Path(name).expanduser()
        if path.exists():
            files = sorted(file for file in (path, *path.rglob("*")) if file.is_file())
            stamps.append([(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files])
            continue
        try:
            stamps.append(dataset_info(name).sha)
        except Exception:  # then the stream is unknown, and only a run that is told to resumes
            return None
    reading = script_args.dataset_config, script_args.dataset_train_split, script_args.dataset_columns
    return digest([stamps, parts, *reading])


def _describe(history: History) -> str:
    results = [entry for entry in history if "eval_loss" in entry]
    if not results:  # a copy of a recipe may evaluate otherwise
        return "All results are in trainer_state.json."
    before, after = results[0] if results[0]["step"] == 0 else {}, results[-1]
    if "eval_accuracy" in after:
        return f"Held-out accuracy: {_change(before.get('eval_accuracy'), after['eval_accuracy'], '.1%')}"
    if "eval_preference_accuracy" in after:
        change = _change(after["eval_reference_preference_accuracy"], after["eval_preference_accuracy"], ".1%")
        return f"Held-out preference accuracy: {change}"
    accuracy = after.get("eval_rewards/accuracies")
    agreement = "" if accuracy is None else f"; {accuracy:.1%} of the rewards have their label's sign"
    return f"Held-out loss: {_change(before.get('eval_loss'), after['eval_loss'], '.4f')}{agreement}"


def _change(before: float | None, after: float, form: str) -> str:
    return f"{after:{form}}" if before is None else f"{before:{form}} before, {after:{form}} after"


class _Lines(TrainerCallback):
    """Prints a short line in place of each dictionary of metrics."""

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **kwargs: Any) -> None:
        best = args.metric_for_best_model and f"eval_{args.metric_for_best_model.removeprefix('eval_')}"
        values = [f"{name} {logs[name]:.4g}" for name in dict.fromkeys((*_SHOWN, best)) if logs.get(name) is not None]
        if values and state.is_world_process_zero and "train_runtime" not in logs:
            tqdm.write(f"Step {state.global_step}: {', '.join(values)}")


class _Bars(ProgressCallback):
    """Transformers' bars, with titles. That of training shows at once, whatever TQDM_DELAY says."""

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
