"""SADL (Chen, Li and Banerjee, NeurIPS 2025): adaptive steps from sketched updates."""

import math
import warnings
from collections.abc import Iterator
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hf_optim._options import ADAM_RULES, COUNT, POSITIVE, SWITCH, Rule, one_of, optional
from hf_optim._shards import is_distributed
from hf_optim.optim._adam import AdamTensors, adam_moments, adam_options, adamw_update, split_adamw_update
from hf_optim.optim._base import by_group, first_non_finite, gradient
from hf_optim.optim._displacing import DisplacingOptimizer
from hf_optim.optim._groups import Group, Parameters, usual_groups
from hf_optim.optim._hooks import Replicas
from hf_optim.optim._precision import add_scaled, derive_seed, flattened, zeros_for
from hf_optim.optim._sketch import Sketch, turns_to_cover
from hf_optim.optim._state import Slot

_SHARE = Rule(lambda value: POSITIVE.holds(value) and 1e-5 <= value <= 1, "the share of numbers sent, from 1e-5 to 1")
_LOCAL_LR = 0.01
SHARDING_OBSTACLE = (
    "it saves the exchange of gradients, but sharding sends all weights in every pass. Use DDP, or another optimizer"
)


class SADL(DisplacingOptimizer):
    """Data-parallel Adam that sends a small random sketch in place of the gradient.

    In a round, each rank takes `local_steps` SGD steps and sketches their sum. The sketches are averaged in one
    all-reduce, and every rank takes the same AdamW step on the de-sketched mean. DDP's own all-reduce is switched off.
    Inside a round, the model holds the round's starting weights, except during a training pass.

    Args:
        params: A model, named parameters, parameters or groups. With the first two, vectors are not decayed.
        lr: Adam's learning rate, the paper's κ. The noise of the sketch calls for a higher one than plain Adam's.
        compression: The share of the parameter count that a round sends.
        sketch: `"srht"`, `"count_sketch"` or `"gaussian"`.
        exchange: `"updates"` is the paper's method. `"weights"` is ours: each rank runs its own AdamW, and a round
            makes the ranks' weights equal within the sketched directions. It learns far faster, but the ranks'
            weights differ a little until `flush`.
        local_steps: Optimizer steps in a round.
        local_lr: The rate of the local SGD steps, the paper's η. By default 1 for one step, and otherwise 0.01.
        split: Give the two moments half the sketch each, as the paper's algorithm does.
        amsgrad: Divide by the second moment's running maximum.
        max_grad_norm: Clip the ranks' mean update to this norm, as estimated from its sketch.
        betas: AdamW's.
        eps: AdamW's.
        weight_decay: AdamW's.
        seed: For the sketches, and the rounding of half-precision weights. It must be the same on all ranks.
    """

    _name = "sadl"
    _rules = ADAM_RULES | {
        "compression": _SHARE,
        "sketch": one_of("srht", "count_sketch", "gaussian"),
        "exchange": one_of("updates", "weights"),
        "local_steps": COUNT,
        "local_lr": optional(POSITIVE),
        "split": SWITCH,
        "amsgrad": SWITCH,
        "max_grad_norm": optional(POSITIVE),
    }
    _shared_options = tuple(_rules.keys() - {"lr", "betas", "eps", "weight_decay", "amsgrad"})

    def __init__(
        self,
        params: Parameters,
        lr: float,
        compression: float = 0.01,
        *,
        sketch: Literal["srht", "count_sketch", "gaussian"] = "srht",
        exchange: Literal["updates", "weights"] = "updates",
        local_steps: int = 1,
        local_lr: float | None = None,
        split: bool = False,
        amsgrad: bool = False,
        max_grad_norm: float | None = None,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        seed: int = 0,
    ) -> None:
        defaults = {
            "lr": lr,
            "compression": compression,
            "sketch": sketch,
            "exchange": exchange,
            "local_steps": local_steps,
            "local_lr": local_lr,
            "split": split,
            "amsgrad": amsgrad,
            "max_grad_norm": max_grad_norm,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "seed": seed,
        }
        super().__init__(usual_groups(params), defaults, params)
        self._progress.update(round=0, local_step=0)
        self._replicas = Replicas(self, replace_all_reduce=True)

    def _check_options(self, options: Group) -> None:
        super()._check_options(options)
        only_for_updates = {"sketch": "srht", "local_lr": None, "split": False, "max_grad_norm": None}
        for name, default in only_for_updates.items():
            if options["exchange"] == "weights" and options[name] != default:
                raise ValueError(f"`{name}={options[name]!r}` does not work with `exchange='weights'`. Remove it.")

    def _sharding_obstacle(self, slot: Slot) -> str:
        return SHARDING_OBSTACLE

    def train(self) -> None:
        if is_distributed():
            self._replicas.search()
        super().train()

    @torch.no_grad()
    def flush(self) -> None:
        """Leave no rank's progress unsent. Call it on all ranks, at the end of training.

        This ends an unfinished round. With `exchange="weights"` it averages the weights, in one full all-reduce.
        """
        self.eval()
        if self._shared["exchange"] == "weights":
            for slot in self._trained():
                slot.weight.copy_(self._mean(zeros_for(slot.weight).copy_(slot.weight)))
        elif self._progress["local_step"]:
            # At the rates of its last step: the schedule has moved on since, often to zero.
            upcoming = [group["lr"] for group in self.param_groups]
            self._set_rates(self._progress["rates"])
            self._end_round(poisoned=False)
            self._set_rates(upcoming)

    def _set_rates(self, rates: list[float]) -> None:
        for group, rate in zip(self.param_groups, rates, strict=False):
            group["lr"] = rate

    def _seed(self, slot: Slot, purpose: str = "rounding") -> int:
        # Not from the count of steps, since a rank may skip a local step alone.
        moment = self._progress["round"], self._progress["local_step"]
        return derive_seed(self._shared["seed"], purpose, slot.position, *moment)

    def _step_at_rest(self, slots: list[Slot]) -> None:
        self._replicas.stop_searching()
        self._prepare_gradients(slots)
        options = self._shared
        is_direct = options["exchange"] == "updates" and options["local_steps"] == 1
        # Where the gradients themselves are sketched, the sketch shows whether they are finite.
        culprit = None if is_direct else first_non_finite(slots)
        if options["exchange"] == "updates" and not is_direct and culprit is None:
            self._add_local_step(slots)
        self._progress["local_step"] += 1
        self._progress["rates"] = [float(group["lr"]) for group in self.param_groups]
        is_sound = self._progress["local_step"] < options["local_steps"] or self._end_round(culprit is not None)
        if options["exchange"] == "weights" and is_sound and culprit is None:
            self._update(slots)
        culprit = culprit if is_sound else first_non_finite(slots)
        self._count_step(f"the gradient of {culprit.name}" if culprit else None if is_sound else "the mean sketch")

    def _end_round(self, poisoned: bool) -> bool:
        """False if a rank's contribution is not finite; then no weight changes on any rank."""
        self._progress["local_step"] = 0
        slots = self._trained()
        if len({slot.weight.device for slot in slots}) > 1:
            raise ValueError("SADL needs each rank's parameters on one device. Load the model without a `device_map`.")
        is_sound = self._mix_weights(slots, poisoned) if self._shared["exchange"] == "weights" else self._serve(slots)
        self._progress["round"] += is_sound
        if is_sound and (wrapper := self._replicas.wrapper) is not None and _has_running_statistics(wrapper):
            wrapper.require_forward_param_sync = True  # its next pass shares rank 0's, as under plain DDP
        return is_sound

    def _sketch(self, slots: list[Slot], compression: float, *draw: int, turn: int = 0) -> Sketch:
        is_double = any(slot.weight.dtype == torch.float64 for slot in slots)
        like = slots[0].weight.new_empty(0, dtype=torch.float64 if is_double else torch.float32)
        sizes, seed = [slot.weight.numel() for slot in slots], derive_seed(self._shared["seed"], "sketch", *draw)
        return Sketch(sizes, compression, self._shared["sketch"], seed, like, turn)

    def _mean(self, tensor: Tensor) -> Tensor:
        """The mean over the ranks, in place."""
        if is_distributed():
            group = self._replicas.wrapper.process_group if self._replicas.wrapper is not None else None
            dist.all_reduce(tensor.div_(dist.get_world_size(group)), group=group)
        return tensor

    # The paper's method.

    def _local_lr(self) -> float:
        return self._shared["local_lr"] or (1.0 if self._shared["local_steps"] == 1 else _LOCAL_LR)

    def _add_local_step(self, slots: list[Slot]) -> None:
        # Summed apart from the weights, whose difference in half precision would be mostly rounding.
        for slot in slots:
            state = self.state[slot.weight]
            if "gradient_sum" not in state:
                state["gradient_sum"] = zeros_for(slot.weight)
            state["gradient_sum"].add_(gradient(slot))

    def _has_displacement(self) -> bool:
        return self._shared["exchange"] == "updates" and self._progress.get("local_step", 0) > 0

    def _displace(self) -> None:
        moved = [slot for slot in self._trained() if "gradient_sum" in self.state.get(slot.weight, ())]
        # A copy, so that the ranks come back to exactly the same weights.
        self._resting = {slot.weight: slot.weight.clone() for slot in moved}
        for slot in moved:
            add_scaled(slot.weight, self.state[slot.weight]["gradient_sum"], -self._local_lr(), self._seed(slot))

    def _restore(self) -> None:
        while self._resting:
            weight, resting = self._resting.popitem()
            weight.copy_(resting)

    def _serve(self, slots: list[Slot]) -> bool:
        options = self._shared
        sums = [
            slot.weight.grad if options["local_steps"] == 1 else self.state[slot.weight].pop("gradient_sum", None)
            for slot in slots
        ]
        flat, halves = [None if tensor is None else tensor.reshape(-1) for tensor in sums], 1 + options["split"]
        share = options["compression"] / halves
        sketches = [self._sketch(slots, share, self._progress["round"], half) for half in range(halves)]
        means = self._mean(torch.stack([sketch.compress(flat) for sketch in sketches])).mul_(self._local_lr())
        size = means.norm().item() / math.sqrt(halves)
        if not math.isfinite(size):
            return False
        if options["max_grad_norm"] is not None and size > options["max_grad_norm"]:
            means *= options["max_grad_norm"] / size
        self._step_on_sketches(slots, sketches, means)
        return True

    def _step_on_sketches(self, slots: list[Slot], sketches: list[Sketch], means: Tensor) -> None:
        """AdamW, a chunk at a time, so that the de-sketched update never exists whole."""
        moments = []
        for slot in slots:
            state = self.state[slot.weight]
            state["step"] = state.get("step", 0) + 1
            moments.append([moment.view(-1) for moment in adam_moments(state, slot.weight, slot.group["amsgrad"])])
        squares = _floored_squares(sketches[1], means[1]) if len(sketches) > 1 else None
        with flattened([slot.weight for slot in slots]) as weights:
            for pieces, values in sketches[0].expand(means[0]):
                square = None if squares is None else next(squares)
                for index, span, place in pieces:
                    slot, its_moments = slots[index], [moment[span] for moment in moments[index]]
                    update, step = values[place].to(its_moments[0].dtype), self.state[slot.weight]["step"]
                    tensors = AdamTensors(weights[index][span], update, its_moments, step, self._piece_seed(slot, span))
                    if square is None:
                        adamw_update([tensors], **adam_options(slot.group))
                    else:
                        split_adamw_update(tensors, square[place], **adam_options(slot.group))

    def _piece_seed(self, slot: Slot, span: slice) -> int:
        return self._seed(slot, f"from {span.start}")

    # Our variant.

    def _update(self, slots: list[Slot]) -> None:
        for group, members in by_group(slots):
            adamw_update((self._adam_tensors(slot, group["amsgrad"]) for slot in members), **adam_options(group))

    def _mix_weights(self, slots: list[Slot], poisoned: bool) -> bool:
        """Move to the ranks' mean within the sketched directions, which in turn run through a whole basis."""
        if not is_distributed():
            return not poisoned
        cycle, turn = divmod(self._progress["round"], turns_to_cover(self._shared["compression"]))
        sketch = self._sketch(slots, self._shared["compression"], cycle, turn=turn)
        with flattened([slot.weight for slot in slots]) as weights:
            own = sketch.compress(weights)
            gap = self._mean(own + (math.nan if poisoned else 0)) - own
            if not gap.isfinite().all():
                return False
            for pieces, values in sketch.expand(gap, project=True):
                for index, span, place in pieces:
                    add_scaled(weights[index][span], values[place], 1.0, self._piece_seed(slots[index], span))
        return True

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        state["hf_optim"]["rank"] = _rank()
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        writer, step = self._progress.pop("rank"), self._progress["step"]
        if writer != _rank() and step and (self._progress["local_step"] or self._shared["exchange"] == "weights"):
            warnings.warn(
                f"Rank {_rank()} goes on from rank {writer}'s local progress, as its own at step {step} was not saved. "
                "That is sound, but does not repeat an unbroken run. To repeat it, save every rank's state, or use "
                "`exchange='updates'` and save at multiples of `local_steps`.",
                RuntimeWarning,
                stacklevel=2,
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "_replicas"):  # a copy
            self._replicas = Replicas(self, replace_all_reduce=True)


def _rank() -> int:
    return dist.get_rank() if is_distributed() else 0


def _has_running_statistics(model: nn.Module) -> bool:
    return any(getattr(module, "track_running_stats", False) for module in model.modules())


def _floored_squares(sketch: Sketch, mean: Tensor) -> Iterator[Tensor]:
    """Without the floor, the first steps divide by the root of one random number's square, and some explode."""
    for (_, values), variances in zip(sketch.expand(mean), sketch.variances(mean), strict=True):
        yield torch.maximum(values.square(), variances)
