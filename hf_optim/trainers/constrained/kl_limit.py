"""A limit on the KL divergence from the initial model, held by a penalty whose weight follows the divergence."""

import math
import random
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import TrainerCallback

from hf_optim.reporting.record import RunRecord
from hf_optim.scoring.fingerprint import digest_tensors
from hf_optim.trainers.constrained.prompts import InitialHead, RetainedPrompts
from hf_optim.utils.files import VERSION_KEY, check_version
from hf_optim.utils.logging import get_logger

logger = get_logger(__name__)

STATE_NAME = "kl_limit.safetensors"
_STATE_VERSION = 1

# The controller's constants were chosen on the task of benchmarks/_sip_forgetting.py, apart from its test rows.
# The aim is under the limit, because scaling the change up at the end gains more than a lower weight would, and scaling
# it down costs more than a higher one.
_AIM = 0.86
_ALLOWANCE = 1.2
_SMOOTHING = 0.9
_GAIN = 0.05
_MAX_LOG_WEIGHT = math.log(1000)

# The final scaling. It goes up only a little, and only if the penalty has held the run back.
_MAX_SCALE, _MIN_RATIO_TO_GROW, _MIN_WEIGHT_TO_GROW = 1.15, 0.75, 0.1
_CLOSE_ENOUGH = 0.99
_MAX_TRIALS = 12


class PenaltyWeights:
    """A proportional-integral controller of each group's Lagrange multiplier.

    The weight is a base times the recent ratio of the divergence to its target. The base moves until that ratio is 1.

    Early steps add noise, which a falling learning rate takes out again. A run that is held to the limit from the start
    fights that noise with ever larger weights, and learns much less. So the target starts above the limit, the more so
    the larger the base is, and falls to it by the last step.
    """

    def __init__(self, groups: int) -> None:
        self.log_base = torch.zeros(groups, dtype=torch.float64)
        self.ratio = torch.ones(groups, dtype=torch.float64)

    @property
    def weights(self) -> Tensor:
        return self.log_base.exp() * self.ratio

    def update(self, divergence: Tensor, limit: float, progress: float) -> None:
        """`progress` is the share of the run that is done. The clamps keep one odd batch from upsetting the weights."""
        target = _AIM * limit * (1 + _ALLOWANCE * (1 - progress) * (self.log_base / 2).exp())
        ratio = (divergence / target).clamp(0, 10)
        self.ratio = torch.lerp(ratio, self.ratio, _SMOOTHING)
        self.log_base = (self.log_base + _GAIN * (ratio - 1).clamp(max=2)).clamp(-_MAX_LOG_WEIGHT, _MAX_LOG_WEIGHT)


def largest_scale(ratio_at: Callable[[float], float], may_grow: bool = False) -> float:
    """A scale at which the rising function `ratio_at` is just within 1, or 0 if it is never found to be within.

    A divergence grows about as the square of the change in the weights, so a secant on log scales needs few trials.
    """
    scale, ratio, power = 1.0, ratio_at(1.0), 2.0
    if ratio > 1:
        low, high = 0.0, 1.0
    elif may_grow and _MIN_RATIO_TO_GROW <= ratio < _CLOSE_ENOUGH:
        low, high = 1.0, _MAX_SCALE
    else:
        return scale
    for _ in range(_MAX_TRIALS):
        guess = scale * ((1 + _CLOSE_ENOUGH) / 2 / ratio) ** (1 / power)
        if not low < guess < high:
            guess = (low + high) / 2
        found = max(ratio_at(guess), 1e-12)
        if _CLOSE_ENOUGH <= found <= 1:
            return guess
        low, high = (guess, high) if found <= 1 else (low, guess)
        power = min(max(math.log(found / ratio) / math.log(guess / scale), 1.0), 4.0)
        scale, ratio = guess, found
    return low


def rows_of_step(group: range, step: int, count: int, seed: int) -> list[int]:
    """A group is read in shuffled passes. Those that do not fill a pass's last step wait for the next pass."""
    count = min(count, len(group))
    epoch, place = divmod(step, len(group) // count)
    return random.Random(f"{seed}:{epoch}").sample(group, len(group))[place * count : (place + 1) * count]


class KLLimit(TrainerCallback):
    """Each step adds the weighted gradient of a few prompts' divergence, so its cost does not grow with their number.

    That brings the run near the limit. At the end all prompts are measured, and the change in the weights is scaled
    until it just holds the limit. That needs only forward passes, and so cannot overfit the retained prompts.
    """

    remedy = "Raise the limit, or train to the end."

    def __init__(self, trainer: Any, retained: Any, held_out: Any) -> None:
        self._trainer, self._args = trainer, trainer.args
        self.rows = RetainedPrompts(trainer, retained, "retained_dataset")
        self._held_out = None if held_out is None else RetainedPrompts(trainer, held_out, "retained_eval_dataset")
        self._all_prompts = {"retained": self.rows} | ({"held_out": self._held_out} if self._held_out else {})
        self._penalty = PenaltyWeights(len(self.rows.groups))
        self._initial: dict[str, Tensor] = {}  # of the trained weights, on the CPU
        self._divergences: Tensor | None = None  # of all prompts, if the present weights have been measured
        self._held_out_metrics: dict[str, float] = {}
        self._step_metrics: dict[str, float] = {}
        self._final_scale = 1.0
        self.has_started = False

    @property
    def _weights(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self._trainer.model.named_parameters() if weight.requires_grad}

    def _note_initial_weights(self) -> None:
        if not self._initial:
            self._initial = {name: weight.detach().to("cpu", copy=True) for name, weight in self._weights.items()}
            self._initial_digest = digest_tensors(self._initial.items())
            self._head = InitialHead(self._trainer)

    def _start(self) -> None:
        if not self.has_started:
            self._note_initial_weights()
            for prompts in self._all_prompts.values():
                prompts.sample()
                prompts.keep_initial(self._head)
            self.has_started = True

    # Training.

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._start()

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        step, weights = state.global_step, self._penalty.weights
        drawn = [rows_of_step(group, step, args.retained_per_step, args.seed) for group in self.rows.groups]
        sizes = torch.tensor([len(rows) for rows in drawn])
        found = self.rows.backward([row for rows in drawn for row in rows], (weights / sizes).repeat_interleave(sizes))
        means = torch.stack([part.mean() for part in found.split(sizes.tolist())])
        self._penalty.update(means, args.kl_limit, (step + 1) / state.max_steps)
        self._step_metrics = {"kl": means.max().item(), "kl_weight": weights.max().item()}
        self._divergences, self._held_out_metrics, self._final_scale = None, {}, 1.0

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step + 1 == state.max_steps:  # before the last evaluation and checkpoint
            self.settle(may_grow=self._penalty.weights.max().item() > _MIN_WEIGHT_TO_GROW)

    @torch.no_grad()
    def settle(self, as_saved: Callable[[], AbstractContextManager[Any]] = nullcontext, may_grow: bool = False) -> None:
        """Scale the change since the start until the weights, as `as_saved` shows them, hold the limit."""
        present = 1.0

        def ratio_at(scale: float) -> float:
            nonlocal present
            if scale != present:
                for name, weight in self._weights.items():
                    weight.lerp_(self._initial[name].to(weight), 1 - scale / present)
                present = scale
            with as_saved():
                self.measure()
            return self.excess + 1

        scale = largest_scale(ratio_at, may_grow) or 1.0  # without a solution, nothing is given up
        if scale != present:
            ratio_at(scale)
        self._final_scale *= scale
        if scale < 0.8:
            logger.warning(
                "To hold `kl_limit`, only %.0f%% of the change in the weights was kept. A longer run or a lower "
                "learning rate would learn more within the limit.",
                100 * scale,
            )

    # Measuring.

    def measure(self) -> None:
        self._start()
        self._divergences, self._held_out_metrics = self.rows.divergences(), {}

    def measure_held_out(self) -> dict[str, float]:
        self._start()
        if self._held_out is not None:
            self._held_out_metrics = _by_group("eval_retained_kl", self._held_out, self._held_out.divergences())
        return self._held_out_metrics

    @property
    def excess(self) -> float:
        """The share by which the worst group is over the limit."""
        assert self._divergences is not None
        return self.rows.group_means(self._divergences).max().item() / self._args.kl_limit - 1

    @property
    def is_held(self) -> bool:
        return self._divergences is not None and self.excess <= 1e-6

    def describe_excess(self) -> str:
        return f"the KL divergence on the retained prompts is {self.excess:.2%} above `kl_limit`"

    def metrics(self) -> dict[str, float]:
        if self._divergences is None:
            return {}
        return {
            **_by_group("retained_kl", self.rows, self._divergences),
            "retained_limit": self._args.kl_limit,
            "retained_violation": max(self.excess, 0.0) * self._args.kl_limit,
            "retained_worst": self._divergences.max().item(),
            **self._held_out_metrics,
        }

    def step_metrics(self) -> dict[str, float]:
        return self._step_metrics

    def details(self) -> dict[str, Any]:
        return {"held_out_prompts": len(self._held_out or ()), "final_scale": self._final_scale}

    # Checkpoints.

    def save(self, checkpoint: Path) -> None:
        """The continuations are stored, because other hardware would draw others."""
        tensors = {"log_base": self._penalty.log_base, "ratio": self._penalty.ratio}
        for prompts in self._all_prompts.values():
            tensors[f"{prompts.digest}.ids"] = torch.tensor([token for ids in prompts.continuations for token in ids])
            tensors[f"{prompts.digest}.lengths"] = torch.tensor([len(ids) for ids in prompts.continuations])
        if isinstance(self._trainer.model, PeftModel):  # a new adapter is random, and may not come out the same again
            tensors |= {f"initial.{name}": weight.contiguous() for name, weight in self._initial.items()}
        metadata = {VERSION_KEY: str(_STATE_VERSION), "initial_weights": self._initial_digest}
        save_file(tensors, checkpoint / STATE_NAME, metadata)

    @torch.no_grad()
    def resume(self, checkpoint: Path, earlier: RunRecord) -> None:
        """Call it before the checkpoint's weights are loaded. It leaves the initial ones in the model."""
        file = checkpoint / STATE_NAME
        try:
            with safe_open(file, "pt") as stored:
                metadata, tensors = stored.metadata(), {key: stored.get_tensor(key) for key in stored.keys()}  # noqa: SIM118
        except (OSError, SafetensorError) as error:
            raise ValueError(f"{file} is missing or damaged. Resume from an earlier checkpoint.") from error
        check_version(int(metadata[VERSION_KEY]), _STATE_VERSION, file)
        self._note_initial_weights()
        adapter = {key.removeprefix("initial."): tensors[key].clone() for key in tensors if key.startswith("initial.")}
        initial = {name: adapter.get(name, weight) for name, weight in self._initial.items()}
        if digest_tensors(initial.items()) != metadata["initial_weights"]:
            raise ValueError(
                f"{checkpoint} was trained from other initial weights, and `kl_limit` is measured from those. Build "
                f"the trainer with the model that the run began with ({earlier.model or 'built in memory'}), and not "
                "with a checkpoint."
            )
        self._initial, self._initial_digest = initial, metadata["initial_weights"]
        for name, weight in self._weights.items():
            weight.copy_(initial[name])
        self._head = InitialHead(self._trainer)
        for prompts in self._all_prompts.values():
            if f"{prompts.digest}.ids" in tensors:
                parts = tensors[f"{prompts.digest}.ids"].split(tensors[f"{prompts.digest}.lengths"].tolist())
                prompts.continuations = [ids.tolist() for ids in parts]
            else:  # the held-out prompts may change
                prompts.sample()
            prompts.keep_initial(self._head)
        self._penalty.log_base, self._penalty.ratio = tensors["log_base"].clone(), tensors["ratio"].clone()
        self._divergences, self.has_started = None, True


def _by_group(name: str, prompts: RetainedPrompts, divergences: Tensor) -> dict[str, float]:
    """The worst group's mean under `name`, and each named group's."""
    means = prompts.group_means(divergences).tolist()
    return {name: max(means)} | {
        f"{name}/{group}": mean for group, mean in zip(prompts.names or (), means, strict=False)
    }
