"""PaZO (Zhao, Ding, Fang and Lin, NeurIPS 2025): preconditioned steps from forward passes alone."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hf_optim.optim.pazo.guidance import Guide
from hf_optim.optim.pazo.noise import Direction, Move, move_weights
from hf_optim.optim.pazo.perturbation import perturbed, perturbed_shards
from hf_optim.optim.pazo.preconditioners import (
    PRECONDITIONERS,
    Directions,
    Given,
    Hessian,
    Measurement,
    Preconditioner,
    hessian_operator,
)
from hf_optim.optim.pazo.taps import Layout, find_layout, refuses_gradients
from hf_optim.optim.precision import HALF, without_autocast
from hf_optim.optim.state import BaseOptimizer, Parameters, Slot, as_list, is_named, usual_groups
from hf_optim.utils.options import COUNT, NOT_NEGATIVE, NUMBER, POSITIVE, SHARE, SWITCH, WHOLE, one_of, optional
from hf_optim.utils.patching import without_cudnn_attention
from hf_optim.utils.shards import is_distributed, own_rows, reshard

Closure = Callable[[], Tensor | float]

# The running mean square of the projected gradients forgets slowly, or steps would grow as the loss flattens.
_AVERAGING_STEPS = 500
# A relative rate ramps up over these first steps, while that mean is still noisy.
_WARMUP_STEPS = 20
# In root mean squares. An outlier marks a sharp direction, where a step in proportion to it would overshoot.
_CLIP_RATIO = 1.5
# Steps without any change of the loss, after which a warning is given.
_FLAT_STEPS = 10


@dataclass
class _Step:
    """A step under way: its directions by their number, and the losses summed so far."""

    preconditioner: Preconditioner
    directions: dict[int, Directions]
    guide: Guide | None
    losses: Tensor | None = None  # plus and minus for each direction, then the unperturbed loss if it is needed


class PaZO(BaseOptimizer):
    """Optimises from loss values alone, in the memory of inference.

    A step draws noise z, and makes it a random direction u = z / √S, where S is a diagonal estimate of the Hessian.
    It measures the projected gradient p along u, and takes

        p = (L(θ + probe_size · u) − L(θ − probe_size · u)) / (2 · probe_size)
        θ ← θ − lr · (p · u + weight_decay · θ)

    The `"guided"` preconditioner takes its direction from the gradient at a Transformers model's head. Its two
    passes train a classifier's head, and the linear layers that end attention and the MLP in the upper half of the
    model. Autograd runs from the loss to the last layer's output, and through no matrix of the body. Such a step
    lowers its batch's loss by about 30 times `lr`, and leaves the other weights alone. Random directions, as for
    `"block"`, are taken only while the loss has given no gradient, or where the body is trained but none of those
    layers is.

    The perturbation is never written to the weights: each operation that reads one gets perturbed values, made on its
    device. So a model that writes to a weight, or takes its address, is refused, and a view that was taken earlier
    does not see the perturbation. Half precision is rounded stochastically. Under `torch.distributed`, the ranks
    average their losses and, if guided, the head's gradient and about 20 rows' worth of each other guided matrix.

    Args:
        params: A model, named parameters, parameters or groups. With the first two, vectors are not decayed.
        lr: The learning rate. MeZO's kind, such as 1e-6, unless `relative_lr`.
        probe_size: The size of the perturbation, MeZO's ε.
        preconditioner: How S is estimated. `"block"` perturbs one kind of tensor at a time, such as every
            `q_proj.weight`, and S is that block's share of the mean of p². It is the default without `relative_lr`,
            and `"guided"`, which needs that, is the default with it. `"tensor"` and
            `"element"` perturb all, and measure the curvature with a third pass. `"hizoo"` and `"mezo"` are those
            methods. `"element"` and `"hizoo"` keep a float32 for each weight.
        relative_lr: Divide p by its running mean square, after clipping it to 1.5 times that mean's root. `lr` is then
            about the amount by which a step lowers its own batch's loss, whatever is trained; 5e-3 suits fine-tuning.
            That assumes a loss near 1. `PaZOTrainer` sees to this for a regression; elsewhere, scale the targets.
        directions: Directions to average in a step, at two passes each.
        adaptation_rate: How fast S moves. By default 0.05 for blocks, 0.01 for tensors and elements, 1e-8 for HiZOO.
        hessian: A known Hessian H, in place of a `preconditioner`: a matrix over the trained parameters, flattened
            in the order given, or its diagonal, as one vector or as a tensor for each, in a list or by name.
        order: With `hessian`, u = H^(−order) z. At 0.5 a step is Newton's on average; at 0 it is MeZO's.
        weight_decay: As above.
        seed: For the noise. It must be the same on all ranks.
    """

    _name = "pazo"
    _rules = {  # noqa: RUF012
        "lr": NOT_NEGATIVE,
        "probe_size": POSITIVE,
        "preconditioner": one_of(*PRECONDITIONERS, None),
        "relative_lr": SWITCH,
        "directions": COUNT,
        "adaptation_rate": optional(SHARE),
        "weight_decay": NOT_NEGATIVE,
        "seed": WHOLE,
    }
    _shared_options = tuple(_rules.keys() - {"lr", "weight_decay"})
    _current: _Step | None = None
    _operator: Tensor | dict[Tensor, Tensor] | None = None
    _has_warned = False
    _takes_gradients = True

    def __init__(
        self,
        params: Parameters,
        lr: float,
        probe_size: float = 1e-3,
        *,
        preconditioner: Literal["guided", "block", "tensor", "element", "hizoo", "mezo"] | None = None,
        relative_lr: bool = False,
        directions: int = 1,
        adaptation_rate: float | None = None,
        hessian: Hessian | None = None,
        order: float = 0.5,
        weight_decay: float = 0.0,
        seed: int = 0,
    ) -> None:
        NUMBER.check("order", order)
        if isinstance(params, torch.jit.ScriptModule) or hasattr(params, "_orig_mod"):
            raise ValueError("A compiled or scripted model would not see PaZO's perturbations. Pass the plain one.")
        if hessian is None and order != 0.5:
            raise ValueError("`order` applies only to a known Hessian. Pass `hessian`, or remove `order`.")
        if hessian is not None and preconditioner is not None:
            raise ValueError("`hessian` takes the place of a `preconditioner`. Pass only one of them.")
        if adaptation_rate is not None and (hessian is not None or preconditioner == "mezo"):
            raise ValueError("`adaptation_rate` has no effect with `hessian` or `preconditioner='mezo'`. Remove it.")
        if preconditioner == "guided" and not relative_lr:
            raise ValueError(
                "The `guided` preconditioner needs `relative_lr=True`. For MeZO's kind of rate, use `block`."
            )
        if preconditioner is None and hessian is None:
            preconditioner = "guided" if relative_lr else "block"
        defaults = {
            "lr": lr,
            "probe_size": probe_size,
            "preconditioner": preconditioner,
            "relative_lr": relative_lr,
            "directions": directions,
            "adaptation_rate": adaptation_rate,
            "weight_decay": weight_decay,
            "seed": seed,
        }
        entries = as_list(params)
        super().__init__(usual_groups(entries), defaults, params)
        if hessian is not None:
            named = entries if is_named(entries) else [(slot.name, slot.weight) for slot in self._slots()]
            self._hessian_order = [weight for _, weight in named if weight.requires_grad]
            self._operator = hessian_operator(hessian, order, {n: w for n, w in named if w.requires_grad})

    @torch.no_grad()
    def probe(self, closure: Closure) -> Tensor:
        """Add a micro-batch to the coming step. All micro-batches share the step's directions.

        Args:
            closure: Returns the loss and calls no `backward`. It runs twice for each direction, and once more for
                some preconditioners, with the same torch random numbers each time. The step follows the sum of the
                micro-batches' losses, so scale them as you would for a backward pass. Call `model.eval()` first, or
                each pass updates the batch-norm statistics.

        Returns:
            The micro-batch's loss: the unperturbed one if that was measured, and otherwise the mean of the passes.
        """
        step = self._current or self._begin()
        self._current = None  # until the end, so that an exception discards the step
        size, losses = self._shared["probe_size"], []
        shifts = [
            {weight: direction.times(sign * size) for weight, direction in directions.items()}
            for directions in step.directions.values()
            for sign in (1, -1)
        ]
        if step.preconditioner.needs_unperturbed_loss:
            shifts.append({})
        if step.guide is not None and not shifts:
            shifts = [{}] * step.guide.passes
        device = self._trained()[0].weight.device
        devices = [] if device.type == "cpu" else [device]
        sharded_model = self._live_model if self._shard() else None
        passes = [closure] * len(shifts)
        if step.guide is not None and self._takes_gradients:
            taps = step.guide.taps()
            passes[0] = partial(self._first_pass, taps.first_pass, closure)
            if step.guide.passes == 2:
                passes[1] = partial(taps.second_pass, closure)
        for number, (shift, run) in enumerate(zip(shifts, passes, strict=True), 1):
            # Every pass but the last puts the generator back, so that all get the same dropout.
            same_dropout = torch.random.fork_rng(devices, number < len(shifts), device_type=device.type)
            perturbation = perturbed(shift) if sharded_model is None else perturbed_shards(sharded_model, shift)
            with same_dropout, perturbation, without_cudnn_attention():
                losses.append(self._as_loss(run()))
        stacked = torch.stack(losses)
        step.losses = stacked if step.losses is None else step.losses + stacked
        self._current = step
        return self._batch_loss(stacked, step)

    def _first_pass(self, run: Callable[[Closure], Any], closure: Closure) -> Any:
        try:
            return run(closure)
        except RuntimeError as error:
            if not refuses_gradients(error):
                raise
        self._takes_gradients = False
        self._progress.pop("is_guided", None)
        warnings.warn(
            "The loss cannot take tensors that have a gradient, so PaZO's steps are not guided, and learn far more "
            "slowly. Compute it with torch's operations, or set `preconditioner='block'`.",
            stacklevel=2,
        )
        return closure()

    @torch.no_grad()
    def step(self, closure: Closure | None = None) -> Tensor:  # type: ignore[override]
        """Update the weights. A step whose loss is not finite is skipped, with a warning.

        Args:
            closure: As for `probe`. Leave it out if the step's micro-batches have all been probed.

        Returns:
            The sum of the micro-batches' losses, averaged over the ranks.
        """
        if closure is not None:
            self.probe(closure)
        step, self._current = self._current, None
        if step is None or step.losses is None:
            raise ValueError(
                "PaZO needs a closure that returns the loss: `optimizer.step(lambda: model(**batch).loss)`. In place "
                "of a stock trainer, use `PaZOTrainer` or `PaZOMixin`."
            )
        losses = step.losses
        if is_distributed():
            losses = losses.to(next(self._slots()).weight.device) / dist.get_world_size()
            dist.all_reduce(losses)
        values = losses.tolist()
        non_finite = None if all(map(math.isfinite, values)) else "the loss"
        if step.guide is not None and non_finite is None:
            step.guide.average_over_ranks()
            size = step.guide.largest_sum()
            if not math.isfinite(size):
                non_finite = "the head's gradient"
            elif size > 0 and step.guide.suffices:
                self._progress["is_guided"] = True
        if non_finite is None:
            self._update(step, values)
        self._count_step(non_finite)
        return self._batch_loss(losses, step)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discard the micro-batches probed since the last step.

        Args:
            set_to_none: As in torch, for any gradients that the parameters hold.
        """
        super().zero_grad(set_to_none)
        self._current = None

    def _sharding_obstacle(self, slot: Slot) -> str | None:
        if self._model is None:
            return "it must watch the model gather them. Pass the model itself"
        if self._shared["preconditioner"] in ("element", "hizoo", None):
            return "every rank would need a curvature for every weight. Use the `block` preconditioner"
        return None

    def _begin(self) -> _Step:
        slots, options = self._trained(), self._shared
        if not slots:
            raise ValueError("None of PaZO's parameters has `requires_grad`. Build it after `get_peft_model`.")
        self._check_shards()
        if odd := [slot.name for slot in slots if type(slot.part) not in (nn.Parameter, Tensor)]:
            raise ValueError(f"PaZO cannot perturb {odd[0]}, which is a tensor subclass. Freeze it, and use LoRA.")
        if (options["preconditioner"] is None) != (self._operator is not None):
            raise ValueError("The loaded state and this optimizer differ in having a `hessian`. Build it as before.")
        if self._operator is not None:
            by_weight = {slot.weight: slot for slot in slots}
            slots = [by_weight[weight] for weight in self._hessian_order]
        kind = PRECONDITIONERS.get(options["preconditioner"], Given)
        preconditioner = kind(slots, self.state, self._progress, options["seed"], options["adaptation_rate"])
        if isinstance(preconditioner, Given) and self._operator is not None:
            preconditioner.operator = self._operator
        first = self._progress["step"] * options["directions"]
        draws = range(first, first + options["directions"])
        with without_autocast(slots[0].weight):
            guide = None
            if layout := self._layout():
                by_weight = {slot.weight: slot for slot in slots}
                # Not in `state`, whose tensors a checkpoint splits between ranks as it does the weights.
                guide = Guide(layout, by_weight, self._progress.setdefault("guidance", {}), options["seed"])
            if guide is None or not guide.suffices:  # as after freezing some weights
                self._progress.pop("is_guided", None)
            directions = {} if self._is_guided else {draw: preconditioner.directions(draw) for draw in draws}
            return _Step(preconditioner, directions, guide)

    @property
    def _is_guided(self) -> bool:
        """Whether guided steps have taken the place of random directions, as they do once a gradient has come."""
        return self._progress.get("is_guided", False)

    def _layout(self) -> Layout | None:
        """What gets guided steps."""
        if self._shared["preconditioner"] != "guided":
            return None
        reshard(self._live_model)  # or its modules might hold gathered copies of our weights
        return find_layout(self._live_model, {slot.weight for slot in self._trained()})

    def _as_loss(self, value: Any) -> Tensor:
        if not isinstance(value, Tensor | float | int) or (isinstance(value, Tensor) and value.numel() != 1):
            raise TypeError(f"The closure must return the loss as one number, not {value!r:.80}.")
        if isinstance(value, Tensor) and value.dtype in HALF and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"The loss is in {value.dtype}, which rounds away most of the difference between two passes. Compute "
                "it from `logits.float()`, or under autocast, which in a trainer is `bf16=True`.",
                RuntimeWarning,
                stacklevel=2,
            )
        is_on_mps = isinstance(value, Tensor) and value.is_mps  # which has no float64
        return torch.as_tensor(value, dtype=torch.float32 if is_on_mps else torch.float64).detach().reshape(())

    @staticmethod
    def _batch_loss(losses: Tensor, step: _Step) -> Tensor:
        return losses[-1] if step.preconditioner.needs_unperturbed_loss else losses.mean()

    def _update(self, step: _Step, losses: list[float]) -> None:
        if not self._is_guided:
            self._follow_random_directions(step, losses)
        if step.guide is not None:
            if self._is_guided:  # the other weights are not trained, so nothing would make up for their decay
                self._move([slot for slot in self._trained() if slot.weight in step.guide.weights], {}, 0.0, True)
            step.guide.update(partial(self._seed, purpose="guidance"))
        torch.clear_autocast_cache()  # it would go on serving the old weights

    def _follow_random_directions(self, step: _Step, losses: list[float]) -> None:
        size, preconditioner = self._shared["probe_size"], step.preconditioner
        measurements = [
            Measurement(draw, (plus - minus) / (2 * size), (plus + minus - 2 * losses[-1]) / size**2)
            for draw, plus, minus in zip(step.directions, losses[::2], losses[1::2], strict=False)
        ]
        if preconditioner.learns_before_update:
            for measurement in measurements:
                preconditioner.learn(measurement)
        factors = self._step_factors([measurement.projected_grad for measurement in measurements])
        for number, (factor, directions) in enumerate(zip(factors, step.directions.values(), strict=True)):
            self._move(self._trained(), directions, factor / len(factors), decays=number == 0)
        if not preconditioner.learns_before_update:
            for measurement in measurements:
                preconditioner.learn(measurement)

    def _move(self, slots: list[Slot], directions: Directions, factor: float, decays: bool) -> None:
        moves = []
        for slot in slots:
            lr = float(slot.group["lr"])
            shrink = 1 - lr * slot.group["weight_decay"] if decays else 1.0
            is_perturbed = slot.weight in directions
            if shrink != 1 or (is_perturbed and lr * factor != 0):  # a weight outside this step's block still decays
                way = directions[slot.weight].times(-lr * factor) if is_perturbed else Direction(self._seed(slot), 0.0)
                offset = own_rows(slot.weight).start * math.prod(slot.weight.shape[1:])
                moves.append(Move(slot.part.detach(), way._replace(offset=offset), shrink))
                torch.autograd.graph.increment_version(slot.weight)  # the kernels write behind torch's back
        move_weights(moves)

    def _step_factors(self, projected_grads: list[float]) -> list[float]:
        """The projected gradients, clipped and normalised if the rate is relative. Updates their mean square."""
        # The stored state calls a projected gradient a slope.
        count, mean = self._progress.get("slopes", 0), self._progress.get("mean_square_slope", 0.0)
        if any(projected_grads):  # zeros, which a loss with jumps often gives, would make the next step huge
            count += 1
            mean += (sum(grad**2 for grad in projected_grads) / len(projected_grads) - mean) / min(
                count, _AVERAGING_STEPS
            )
        self._progress.update(slopes=count, mean_square_slope=mean)
        if count == 0 and self._progress["step"] + 1 == _FLAT_STEPS:
            warnings.warn(
                f"No perturbation has changed the loss in {_FLAT_STEPS} steps, so nothing is learnt. If the loss moves "
                "in jumps, raise `probe_size`. A loss whose value is constant by design, as GRPO's is, cannot be used.",
                RuntimeWarning,
                stacklevel=2,
            )
        if not self._shared["relative_lr"]:
            return projected_grads
        gain = min(count / _WARMUP_STEPS, 1.0) / mean if mean > 0 else 0.0
        limit = _CLIP_RATIO * math.sqrt(mean)
        return [gain * max(-limit, min(grad, limit)) for grad in projected_grads]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._current = None

    def __getstate__(self) -> dict[str, Any]:
        given = {name: value for name, value in vars(self).items() if name in ("_operator", "_hessian_order")}
        return {**super().__getstate__(), **given}
