"""Stock optimizers on bf16 and fp16 weights, where a small update would otherwise round to nothing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import AdamW, Optimizer

from hf_optim.optim.base import weights_of
from hf_optim.optim.precision import (
    HALF,
    AdamTensors,
    adam_options,
    adamw_update,
    add_scaled,
    buckets,
    copy_into,
    derive_seed,
    round_into,
)
from hf_optim.utils.shards import local

_MOMENTS = ("exp_avg", "exp_avg_sq")
_REMAINDER = "master_remainder"


class StochasticRoundingAdamW(AdamW):
    """`torch.optim.AdamW` in the same memory, and with the same saved state, but unbiased in half precision.

    The moments of such weights are bf16, and are rounded stochastically as the weights are. Rounded to nearest, a
    second moment could never fall, as it decays by a thousandth a step; in fp16 it would underflow.

    Args:
        params: Parameters or groups.
        seed: For the rounding. It must be the same on all ranks.
        options: `lr`, `betas`, `eps` and `weight_decay`.
    """

    def __init__(self, params: Any, *, seed: int = 0, **options: Any) -> None:
        super().__init__(params, **options)
        self.seed = seed

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        positions = {weight: position for position, weight in enumerate(weights_of(self))}
        for group in self.param_groups:
            tensors = [self._tensors(w, w.grad, positions[w]) for w in group["params"] if w.grad is not None]
            adamw_update(tensors, **adam_options(group))
        return loss

    def _tensors(self, weight: Tensor, grad: Tensor, position: int) -> AdamTensors:
        """Count a step of the weight, and gather this rank's part of what it needs."""
        state = self.state[weight]
        if not state:
            state["step"] = torch.zeros((), device="cpu")
            state.update({name: torch.zeros_like(weight, dtype=_moment_dtype(weight)) for name in _MOMENTS})
        state["step"] = state["step"].cpu() + 1  # a loaded count may be on the device, where each read would wait
        step, moments = int(state["step"]), [local(state[name]) for name in _MOMENTS]
        return AdamTensors(local(weight), local(grad), moments, step, derive_seed(self.seed, position, step))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        for key, weight in zip(keys, weights_of(self), strict=True):
            if weight.dtype == torch.float16 and key in state_dict["state"]:  # torch has cast its moments to fp16
                for name in _MOMENTS:
                    self.state[weight][name] = state_dict["state"][key][name].to(weight.device, torch.bfloat16)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "seed": self.seed}


def _moment_dtype(weight: Tensor) -> torch.dtype:
    return torch.bfloat16 if weight.dtype in HALF else weight.dtype


class MasterWeights(Optimizer):
    """Steps any optimizer on float32 masters of its half-precision weights. It shares that one's groups and state.

    A weight is its master rounded stochastically, with the same dither at every step. So the model shows, on average,
    even a change far below the spacing of its dtype, and the error never adds up. Between steps only the remainder,
    master − weight, is kept. Thus whatever loads or edits the weights changes the masters too.

    Args:
        optimizer: Any torch optimizer that steps without a closure.
        seed: For the rounding. It must be the same on all ranks.
    """

    def __init__(self, optimizer: Optimizer, *, seed: int = 0) -> None:
        self.optimizer, self.seed = optimizer, seed
        # bitsandbytes finds the embeddings, whose state it keeps in 32 bits, by their identity.
        if hasattr(optimizer, "check_overrides"):
            optimizer.check_overrides()

    def __getattr__(self, name: str) -> Any:
        if name == "optimizer" or name.startswith(("__", "_step_supports")):  # a scaler must unscale for us
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        weights = [weight for weight in weights_of(self) if weight.dtype in HALF and weight.grad is not None]
        with torch.no_grad(), self._masters(weights) as masters:
            _move_gradients(list(masters), list(masters.values()))
            try:
                self.optimizer.step()
            finally:
                _move_gradients(list(masters.values()), list(masters))
        return loss

    def train(self) -> None:
        self._switch("train")

    def eval(self) -> None:
        self._switch("eval")

    def _switch(self, mode: str) -> None:
        """A schedule-free optimizer moves the weights between training and evaluation."""
        if hasattr(self.optimizer, mode):
            with (
                torch.no_grad(),
                self._masters([weight for weight, state in self.state.items() if _REMAINDER in state]),
            ):
                getattr(self.optimizer, mode)()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # torch casts the state to each parameter's dtype.
        halves = (weight for weight in weights_of(self) if weight.dtype in HALF)
        stand_ins = {weight: torch.empty(0, dtype=torch.float32, device=weight.device) for weight in halves}
        with self._standing_in(stand_ins):
            self.optimizer.load_state_dict(state_dict)

    @contextmanager
    def _masters(self, weights: list[Tensor]) -> Iterator[dict[Tensor, Tensor]]:
        """The optimizer holds masters in place of these weights, which then follow them."""
        masters = self._take_masters(list(dict.fromkeys(weights)))
        try:
            with self._standing_in(masters):
                yield masters
        finally:
            positions = {weight: position for position, weight in enumerate(dict.fromkeys(weights_of(self)))}
            parts, wide = [local(weight) for weight in masters], [local(master) for master in masters.values()]
            seeds = [derive_seed(self.seed, positions[weight]) for weight in masters]
            round_into(parts, wide, seeds)
            add_scaled(wide, parts, -1.0, seeds)
            for weight, remainder in masters.items():
                self.state[weight][_REMAINDER] = remainder

    def _take_masters(self, weights: list[Tensor]) -> dict[Tensor, Tensor]:
        for weight in weights:
            if _REMAINDER not in (state := self.state[weight]):
                # State from before the first step here, such as Adagrad's, has the weight's dtype.
                state.update(
                    {name: v.float() for name, v in state.items() if isinstance(v, Tensor) and v.dtype in HALF}
                )
                state[_REMAINDER] = torch.zeros_like(weight, dtype=torch.float32)
        masters = {weight: self.state[weight].pop(_REMAINDER) for weight in weights}
        add_scaled(list(map(local, masters.values())), list(map(local, weights)), 1.0, [0] * len(weights))
        return masters

    @contextmanager
    def _standing_in(self, stand_ins: dict[Tensor, Tensor]) -> Iterator[None]:
        # Changing a weight's own dtype for the step would detach DDP's hooks from it.
        self._replace(stand_ins)
        try:
            yield
        finally:
            self._replace({stand_in: weight for weight, stand_in in stand_ins.items()})

    def _replace(self, tensors: dict[Tensor, Tensor]) -> None:
        for group in self.param_groups:
            group["params"] = [tensors.get(tensor, tensor) for tensor in group["params"]]
        for old, new in tensors.items():
            if old in self.state:
                self.state[new] = self.state.pop(old)

    def __getstate__(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer, "seed": self.seed}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


def _move_gradients(sources: list[Tensor], targets: list[Tensor]) -> None:
    """A few at a time, so that the gradients are never all held in both dtypes."""
    pairs = [(source, target) for source, target in zip(sources, targets, strict=True) if source.grad is not None]
    for bucket in buckets([(local(source), local(target)) for source, target in pairs]):
        # A tensor that is cut over several buckets moves whole, with its first slice.
        moving = [pairs[owner] for owner, start in zip(bucket.owners, bucket.starts, strict=True) if start == 0]
        dense = []
        for source, target in moving:
            grad, source.grad = source.grad, None
            assert grad is not None
            if grad.is_sparse:
                target.grad = grad.to(target.dtype)
            else:
                target.grad = torch.empty_like(grad, dtype=target.dtype)
                dense.append((local(target.grad), local(grad)))
        copy_into([new for new, _ in dense], [old for _, old in dense])
