"""A recipe's training log: a bar, and a short line in place of each dictionary of metrics."""

from typing import Any

from tqdm.auto import tqdm
from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerCallback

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
