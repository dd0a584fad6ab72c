"""SADL (Chen, Li and Banerjee, NeurIPS 2025): data-parallel AdamW that sends a small share of DDP's bytes.

By default each rank takes its own AdamW steps, and `exchange.py` shares them. The paper's method is in `sketch.py`.
Either way the model is the same on all ranks, and a rank's own progress is added during a training pass only.
"""

import math
import warnings
from itertools import groupby
from typing import Any, Literal, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hf_optim.optim.base import Replicas, by_group, first_non_finite, gradient
from hf_optim.optim.perturbing import PerturbingOptimizer
from hf_optim.optim.precision import (
    AdamTensors,
    adam_moments,
    adam_options,
    adamw_update,
    add_scaled,
    copies,
    copy_into,
    derive_seed,
    flattened,
    zeros_for,
)
from hf_optim.optim.sadl.exchange import FORMAT_VERSION, SHARE_OF_A_ROUND, Exchange, Link, link_beside
from hf_optim.optim.sadl.sketch import Sketch, floored_squares, split_adamw_update
from hf_optim.optim.state import Group, Parameters, Slot, calling_trainer, copied_to, options_from, usual_groups
from hf_optim.utils.files import VERSION_KEY, check_version
from hf_optim.utils.options import ADAM_RULES, COUNT, POSITIVE, SWITCH, Rule, one_of, optional
from hf_optim.utils.shards import is_distributed

SHARDING_OBSTACLE = (
    "it saves the exchange of gradients, but sharding sends all weights in every pass. Use DDP, or another optimizer"
)
_SHARE = Rule(lambda value: POSITIVE.holds(value) and 1e-5 <= value <= 1, "the share of numbers sent, from 1e-5 to 1")
# The options that only the paper's method has, with their defaults.
_PAPER_OPTIONS = {"sketch": "srht", "local_lr": None, "split": False, "max_grad_norm": None}
_PAPER_LOCAL_LR = 0.01
# The other ranks' steps arrive late, which acts as more momentum. Less of AdamW's own makes up for it.
_BETA1 = 0.8
# Each round sends more than half of what is left.
_FLUSH_ROUNDS = 4


class SADL(PerturbingOptimizer):
    """Data-parallel AdamW for slow links. It switches DDP's own all-reduce off.

    Each rank takes its own AdamW steps. Every few steps, it sends one bit for each weight's change,
    while the next steps run. What one bit cannot say is kept for the next round (error feedback). Between steps the
    model holds the ranks' consensus, so it can be evaluated or saved at any time. On one process it is plain AdamW.

    It finds the DDP wrapper around its parameters, whose communication hooks are then idle. Without a wrapper it uses
    the default process group, and the ranks must start from the same weights. Batch-norm statistics are rank 0's.

    Args:
        params: A model, named parameters, parameters or groups. With the first two, vectors are not decayed.
        lr: AdamW's learning rate. In the paper's method it is κ, and must be tuned anew.
        compression: The most that a rank sends, as a share of DDP's bytes in float32. At 0.01 a round has 4 steps,
            and from 0.034 on it has one. In the paper's method it is the sketch's share of the weights, met within 3%.
        exchange: `"weights"`, the default, is described above. `"updates"` is the paper's method: the ranks average a
            random sketch of their SGD steps, and all take the same AdamW step on it. It learns far more slowly, and
            its noise reaches weights that have no gradient. The last four options below belong to it, and select it.
        local_steps: Makes the rounds this many times longer, and so divides the traffic.
        amsgrad: Divide by the second moment's running maximum.
        betas: AdamW's. By default (0.8, 0.999), or (0.9, 0.999) in the paper's method. A trainer's `adam_beta1`
            replaces the 0.8 only if you have changed it.
        eps: AdamW's.
        weight_decay: AdamW's.
        seed: For the sketches, and the rounding of half-precision weights. It must be the same on all ranks.
        sketch: `"srht"`, `"count_sketch"` or `"gaussian"`. All cost the same.
        local_lr: The rate of the local SGD steps, the paper's η. By default 1 for one step, and otherwise 0.01.
        split: Give the two moments half the sketch each, as the paper's algorithm does.
        max_grad_norm: Clip the ranks' mean update to this norm, as estimated from its sketch. A trainer's own
            `max_grad_norm` clips each rank's gradient, and works with both methods.
    """

    _name = "sadl"
    _rules = ADAM_RULES | {
        "compression": _SHARE,
        "sketch": one_of("srht", "count_sketch", "gaussian"),
        "exchange": one_of("weights", "updates"),
        "local_steps": COUNT,
        "local_lr": optional(POSITIVE),
        "split": SWITCH,
        "amsgrad": SWITCH,
        "max_grad_norm": optional(POSITIVE),
    }
    _shared_options = tuple(_rules.keys() - {"lr", "betas", "eps", "weight_decay", "amsgrad"})
    # Made at the first step, since all ranks must do that together. Until then, what a loaded state said of it.
    _exchange: Exchange | None = None
    _loaded_exchange: dict[str, Any] | None = None

    def __init__(
        self,
        params: Parameters,
        lr: float,
        compression: float = 0.01,
        *,
        exchange: Literal["weights", "updates"] | None = None,
        local_steps: int = 1,
        amsgrad: bool = False,
        betas: tuple[float, float] | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        seed: int = 0,
        sketch: Literal["srht", "count_sketch", "gaussian"] = "srht",
        local_lr: float | None = None,
        split: bool = False,
        max_grad_norm: float | None = None,
    ) -> None:
        paper = {"sketch": sketch, "local_lr": local_lr, "split": split, "max_grad_norm": max_grad_norm}
        if exchange is None and (name := _paper_option_in(paper)):
            exchange = "updates"
            warnings.warn(
                f"`{name}` selects the paper's SADL, which learns far more slowly than the default. Remove it, or pass "
                "`exchange='updates'` if you want the paper's method.",
                stacklevel=2,
            )
        if betas is None:
            betas = (0.9 if exchange == "updates" else _BETA1, 0.999)
        defaults = {
            "lr": lr,
            "compression": compression,
            "exchange": "weights" if exchange is None else exchange,
            "local_steps": local_steps,
            "amsgrad": amsgrad,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "seed": seed,
            **paper,
        }
        super().__init__(usual_groups(params), defaults, params)
        self._progress.update(round=0, local_step=0)
        self._replicas = Replicas(self, replace_all_reduce=True)

    @classmethod
    def _from_config(cls, config: Any, params: Any, /, **given: Any) -> Self:
        options = {"betas": (config.adam_beta1, config.adam_beta2), "eps": config.adam_epsilon}
        options |= options_from(config, given)
        is_paper = given.get("exchange") == "updates" or _paper_option_in(_PAPER_OPTIONS | given)
        if not is_paper and "betas" not in given and config.adam_beta1 == type(config).adam_beta1:
            options["betas"] = _BETA1, config.adam_beta2
        return cls(params, **options)

    def _check_options(self, options: Group) -> None:
        super()._check_options(options)
        if options["exchange"] == "weights" and (name := _paper_option_in(options)):
            raise ValueError(f"`{name}={options[name]!r}` does not work with `exchange='weights'`. Remove it.")

    def _sharding_obstacle(self, slot: Slot) -> str:
        return SHARDING_OBSTACLE

    def train(self) -> None:
        if is_distributed():
            self._replicas.search()
        super().train()

    @torch.no_grad()
    def flush(self) -> None:
        """Bring the ranks' latest steps into the model. Call it on all ranks, at the end of a plain training loop.

        A trainer's last step does this by itself. If a stock trainer stops early, call
        `trainer.optimizer.optimizer.flush()`, unless it has loaded its best model, to which these steps do not belong.
        It costs four rounds' bytes, or in the paper's method one round's.
        """
        self.eval()
        if self._shared["exchange"] == "updates":
            self._flush_sketch()
        elif not self._progress.get("flushed", True) and (exchange := self._current_exchange()):
            for _ in range(_FLUSH_ROUNDS):
                self._start_round(exchange)
            exchange.finish()
            self._progress["flushed"] = True

    def _step_unperturbed(self, slots: list[Slot]) -> None:
        self._replicas.stop_searching()
        self._prepare_gradients(slots)
        if self._shared["exchange"] == "updates":
            self._step_as_in_paper(slots)
        else:
            self._step_locally(slots)
        if (wrapper := self._replicas.wrapper) is not None and _has_running_statistics(wrapper):
            wrapper.require_forward_param_sync = True  # its next pass shares rank 0's, as under plain DDP
        # Trainer does not tell an optimizer that the run ends. It counts a step after taking it.
        if (trainer := calling_trainer()) is not None and trainer.state.global_step + 1 == trainer.state.max_steps:
            self.flush()

    def _seed(self, slot: Slot, purpose: str = "rounding") -> int:
        # Not from the count of steps, since a rank may skip a local step alone.
        moment = self._progress["round"], self._progress["local_step"]
        return derive_seed(self._shared["seed"], purpose, slot.position, *moment)

    # A rank's own progress, which the model holds during a training pass

    def _own_progress(self) -> tuple[list[Slot], list[Tensor], float]:
        """The parameters that have any, its tensors, and their factor."""
        name, scale = ("unsent", 1.0) if self._shared["exchange"] == "weights" else ("gradient_sum", -self._local_lr())
        slots = [slot for slot in self._trained() if name in self.state.get(slot.weight, ())]
        return slots, [self.state[slot.weight][name] for slot in slots], scale

    def _should_perturb(self) -> bool:
        return bool(self._own_progress()[0])

    def _perturb(self) -> None:
        slots, changes, scale = self._own_progress()
        weights = [slot.weight for slot in slots]
        # A copy, so that the ranks come back to exactly the same weights.
        self._unperturbed = dict(zip(weights, copies(weights), strict=True))
        add_scaled(weights, changes, scale, [self._seed(slot) for slot in slots])

    def _restore(self) -> None:
        copy_into(list(self._unperturbed), list(self._unperturbed.values()))
        self._unperturbed = {}

    # The default method

    def _step_locally(self, slots: list[Slot]) -> None:
        exchange, non_finite = self._current_exchange(), first_non_finite(slots)
        if non_finite is None:
            self._update(slots)
        # A rank that skips a step keeps time with the others.
        self._progress["local_step"] += 1
        if exchange is not None:
            exchange.advance()
            self._progress["flushed"] = False
            if self._progress["local_step"] >= self._round_length():
                self._start_round(exchange)
        self._count_step(non_finite and f"the gradient of {non_finite.name}")

    def _update(self, slots: list[Slot]) -> None:
        for group, members in by_group(slots):
            tensors = [self._adam_tensors(slot, group["amsgrad"]) for slot in members]
            if self._exchange is not None:
                # The rank's weights are the model's plus `unsent`. The step goes into `unsent`, with the decay of both.
                tensors = [
                    item._replace(weight=self.state[slot.weight]["unsent"])
                    for item, slot in zip(tensors, members, strict=True)
                ]
            adamw_update(tensors, **adam_options(group))
            if self._exchange is not None and group["weight_decay"]:
                unsent, seeds = [item.weight for item in tensors], [item.seed for item in tensors]
                add_scaled(unsent, [slot.weight for slot in members], -group["lr"] * group["weight_decay"], seeds)

    def _round_length(self) -> int:
        return math.ceil(self._shared["local_steps"] * SHARE_OF_A_ROUND / self._shared["compression"])

    def _start_round(self, exchange: Exchange) -> None:
        exchange.send(derive_seed(self._shared["seed"], "consensus", self._progress["round"]))
        self._progress["round"] += 1
        self._progress["local_step"] = 0

    def _link(self) -> Link | None:
        """None if this rank is alone."""
        return link_beside(self._process_group()) if is_distributed() else None

    def _current_exchange(self) -> Exchange | None:
        """The exchange of the weights that are being trained now."""
        slots = self._trained()
        weights = [slot.weight for slot in slots]
        if self._exchange is not None:
            if list(map(id, weights)) == list(map(id, self._exchange.weights)):
                return self._exchange
            self._exchange.finish()  # weights have been frozen or unfrozen
        if self._progress.pop("ranks_differ", False):
            for weight in weights:
                weight.copy_(self._mean(zeros_for(weight).copy_(weight)))
        loaded, self._loaded_exchange = self._loaded_exchange, None
        if (link := self._link()) is None:
            moved, changes, _ = self._own_progress()  # from a checkpoint of several ranks
            add_scaled([slot.weight for slot in moved], changes, 1.0, [self._seed(slot) for slot in moved])
            for slot in moved:
                del self.state[slot.weight]["unsent"]
            return None
        _check_one_device(slots)
        if len({weight.dtype == torch.float64 for weight in weights}) > 1:
            raise ValueError("SADL cannot mix float64 parameters with others. Cast the model to one of the two.")
        # Through the host, so that a resumed run needs no more memory than a new one. A frozen weight's is dropped.
        self._exchange = None
        earlier = {weight: state.pop("unsent").cpu() for weight, state in self.state.items() if "unsent" in state}
        self._exchange = Exchange(weights, link)
        for weight, unsent in zip(weights, self._exchange.unsent, strict=True):
            self.state[weight]["unsent"] = unsent.copy_(earlier[weight]) if weight in earlier else unsent
        if loaded is not None:
            self._exchange.resume(loaded)
        return self._exchange

    # The paper's method

    def _local_lr(self) -> float:
        return self._shared["local_lr"] or (1.0 if self._shared["local_steps"] == 1 else _PAPER_LOCAL_LR)

    def _step_as_in_paper(self, slots: list[Slot]) -> None:
        # Where the gradients themselves are sketched, the sketch shows whether they are finite.
        sketches_gradients = self._shared["local_steps"] == 1
        non_finite = None if sketches_gradients else first_non_finite(slots)
        if not sketches_gradients and non_finite is None:
            self._add_gradients(slots)
        self._progress["local_step"] += 1
        self._progress["rates"] = [float(group["lr"]) for group in self.param_groups]
        if self._progress["local_step"] >= self._shared["local_steps"] and not self._exchange_sketches():
            non_finite = first_non_finite(slots)  # None if the fault is another rank's
            self._count_step(f"the gradient of {non_finite.name}" if non_finite else "the mean sketch")
        else:
            self._count_step(non_finite and f"the gradient of {non_finite.name}")

    def _add_gradients(self, slots: list[Slot]) -> None:
        # Summed apart from the weights, whose difference in half precision would be mostly rounding.
        for slot in slots:
            if "gradient_sum" not in self.state[slot.weight]:
                self.state[slot.weight]["gradient_sum"] = zeros_for(slot.weight)
        sums = [self.state[slot.weight]["gradient_sum"] for slot in slots]
        add_scaled(sums, [gradient(slot) for slot in slots], 1.0, [0] * len(slots))

    def _flush_sketch(self) -> None:
        """End an unfinished round at the rates of its last step: the schedule has moved on since, often to zero."""
        if self._progress["local_step"]:
            upcoming = [group["lr"] for group in self.param_groups]
            self._set_rates(self._progress["rates"])
            self._exchange_sketches()
            self._set_rates(upcoming)

    def _set_rates(self, rates: list[float]) -> None:
        for group, rate in zip(self.param_groups, rates, strict=False):
            group["lr"] = rate

    def _exchange_sketches(self) -> bool:
        """End a round. False if a rank's contribution is not finite; then no weight changes on any rank."""
        self._progress["local_step"] = 0
        options, slots = self._shared, self._trained()
        _check_one_device(slots)
        sums = [
            slot.weight.grad if options["local_steps"] == 1 else self.state[slot.weight].pop("gradient_sum", None)
            for slot in slots
        ]
        flat = [None if tensor is None else tensor.reshape(-1) for tensor in sums]
        halves = 2 if options["split"] else 1
        share = options["compression"] / halves
        sketches = [self._sketch(slots, share, half) for half in range(halves)]
        means = self._mean(torch.stack([sketch.compress(flat) for sketch in sketches])).mul_(self._local_lr())
        size = means.norm().item() / math.sqrt(halves)
        if not math.isfinite(size):
            return False
        if options["max_grad_norm"] is not None and size > options["max_grad_norm"]:
            means *= options["max_grad_norm"] / size
        self._step_on_sketches(slots, sketches, means)
        self._progress["round"] += 1
        return True

    def _step_on_sketches(self, slots: list[Slot], sketches: list[Sketch], means: Tensor) -> None:
        """AdamW, a chunk at a time, so that the de-sketched update never exists whole."""
        moments = []
        for slot in slots:
            state = self.state[slot.weight]
            state["step"] = state.get("step", 0) + 1
            moments.append([moment.view(-1) for moment in adam_moments(state, slot.weight, slot.group["amsgrad"])])
        squares = floored_squares(sketches[1], means[1]) if len(sketches) > 1 else None
        with flattened([slot.weight for slot in slots]) as weights:
            for pieces, values in sketches[0].expand(means[0]):
                square = None if squares is None else next(squares)
                for _, run in groupby(pieces, key=lambda piece: id(slots[piece.tensor].group)):
                    members, tensors = list(run), []
                    for index, span, place in members:
                        its_moments = [moment[span] for moment in moments[index]]
                        update, step = values[place].to(its_moments[0].dtype), self.state[slots[index].weight]["step"]
                        seed = self._seed(slots[index], f"from {span.start}")
                        tensors.append(AdamTensors(weights[index][span], update, its_moments, step, seed))
                    options = adam_options(slots[members[0].tensor].group)
                    if square is None:
                        adamw_update(tensors, **options)
                    else:
                        split_adamw_update(tensors, [square[piece.place] for piece in members], **options)

    def _sketch(self, slots: list[Slot], compression: float, half: int) -> Sketch:
        is_double = any(slot.weight.dtype == torch.float64 for slot in slots)
        like = slots[0].weight.new_empty(0, dtype=torch.float64 if is_double else torch.float32)
        seed = derive_seed(self._shared["seed"], "sketch", self._progress["round"], half)
        return Sketch([slot.weight.numel() for slot in slots], compression, self._shared["sketch"], seed, like)

    # The other ranks, and checkpoints

    def _process_group(self) -> dist.ProcessGroup | None:
        return self._replicas.wrapper.process_group if self._replicas.wrapper is not None else None

    def _mean(self, tensor: Tensor) -> Tensor:
        """The mean over the ranks, in place."""
        if is_distributed():
            dist.all_reduce(tensor.div_(dist.get_world_size(self._process_group())), group=self._process_group())
        return tensor

    def _exchange_state(self) -> dict[str, Any] | None:
        return self._loaded_exchange if self._exchange is None else self._exchange.state_dict()

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        state["hf_optim"]["rank"] = _rank()
        if self._shared["exchange"] == "weights":
            state["exchange"] = {VERSION_KEY: FORMAT_VERSION, **(self._exchange_state() or {})}
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        exchange = copied_to(state_dict.get("exchange", {}), next(self._slots()).weight.device)
        check_version(exchange.pop(VERSION_KEY, 0), FORMAT_VERSION, "This state of SADL")
        super().load_state_dict(state_dict)
        self._exchange, self._loaded_exchange = None, exchange or None
        exchanges_weights = self._shared["exchange"] == "weights"
        if exchanges_weights and "exchange" not in state_dict:
            # The first release kept each rank's progress in its own weights. Their mean becomes the consensus.
            self._progress["ranks_differ"] = True
        writer, step = self._progress.pop("rank"), self._progress["step"]
        if writer != _rank() and step and (exchanges_weights or self._progress["local_step"]):
            warnings.warn(
                f"Rank {_rank()} goes on from rank {writer}'s local progress, as its own at step {step} was not saved. "
                "That is sound, but does not repeat an unbroken run. To repeat it, save every rank's state, as "
                "hf_optim's trainers do.",
                RuntimeWarning,
                stacklevel=2,
            )

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_loaded_exchange": self._exchange_state()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "_replicas"):  # a copy
            self._replicas = Replicas(self, replace_all_reduce=True)


def _paper_option_in(options: Group) -> str | None:
    return next((name for name, default in _PAPER_OPTIONS.items() if options[name] != default), None)


def _check_one_device(slots: list[Slot]) -> None:
    if len({slot.weight.device for slot in slots}) > 1:
        raise ValueError("SADL needs each rank's parameters on one device. Load the model without a `device_map`.")


def _rank() -> int:
    return dist.get_rank() if is_distributed() else 0


def _has_running_statistics(model: nn.Module) -> bool:
    return any(getattr(module, "track_running_stats", False) for module in model.modules())
