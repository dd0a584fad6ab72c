"""SARA (Zhang, Yin, Wang and others, NeurIPS 2025): an optimizer whose state lives in sampled subspaces."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from hf_optim.optim.base import GradientOptimizer, Hooks, Replicas, first_non_finite, gradient
from hf_optim.optim.precision import adamw_update, add_scaled, local_norms, without_autocast, working_dtype
from hf_optim.optim.sara.groups import is_projected, make_groups
from hf_optim.optim.sara.rules import INNER, Stack, apply_rule, decomposition_of, transports, works_on_shards
from hf_optim.optim.sara.storage import (
    ADAM_MOMENTS,
    adamw_8bit_update,
    bitsandbytes,
    float_dtype,
    load_moments,
    stacked,
    store_moments,
    unstacked,
)
from hf_optim.optim.sara.subspace import RefreshSync, basis_shape, choose_basis, is_flipped, overlap, shared_bases
from hf_optim.optim.state import Group, Parameters, Slot, calling_trainer, check_per_layer
from hf_optim.utils.options import ADAM_RULES, COUNT, POSITIVE, SWITCH, one_of, optional
from hf_optim.utils.shards import group_of, is_distributed, own_rows, whole

# The most elements that step together, in a float32 copy. A CPU is fastest within its cache, a GPU with few launches.
_CPU_STACK, _GPU_STACK = 1 << 20, 1 << 27


class SARA(GradientOptimizer):
    """Trains all weights, but keeps each matrix's momentum in a subspace of rank r, sampled anew every so often.

    Take a matrix as m × n with m ≤ n. Its basis P holds r singular vectors of the gradient G, drawn in proportion to
    their singular values. With R = Pᵀ G and β = `betas[0]`, the default step is

        M ← β M + (1 − β) R
        U = P · NewtonSchulz(β M + (1 − β) R) + 2 √(m − r) · (G − P R) / ‖G‖
        W ← W − lr · scale · normalise(U)

    where `normalise` gives the rows one norm, and then the columns an RMS of 1. The state is r (m + n) numbers.
    `inner="adam"` takes the paper's step, W ← W − lr · scale · P · Adam(R), with r (m + 2 n) numbers.

    Embeddings, output heads, convolutions and vectors take Adam steps at the unscaled `lr`. Each expert in a 3-D
    weight has its own subspace. As in GaLore, `eps` is added before the bias correction, and decay follows the step.

    Args:
        params: A model, named parameters, parameters or groups. Without names, embeddings are projected too, unless
            their group has `rank=None`.
        lr: The learning rate.
        rank: r. It is capped at the matrix's shorter side.
        update_interval: Optimizer steps between two refreshes of the subspace.
        scale: The factor on the step of projected matrices. By default it is 1 for `"muon"`, at which AdamW's rates
            carry over, and GaLore's 0.25 for the paper's rules.
        subspace: `"sampled"` (SARA), `"top"` (as in GaLore) or `"random"` (as in GoLore, with no decomposition).
        inner: `"muon"`, or one of the paper's: `"adam"`, `"adafactor"`, `"adam_mini"` or `"adam_8bit"`. Adafactor
            takes its momentum from `betas[0]`. Adam-mini has one second moment for each row of R.
        residual: Also step along the part of G outside the subspace. The paper's rules then do so as Fira's code does,
            along G − `scale` · P R. By default, only `"muon"` does.
        moments: At a refresh, `"keep"` them as they are, or `"transport"` the first into the new basis. By default,
            only `"muon"` transports.
        state_dtype: `"float32"`, `"bfloat16"` (rounded stochastically) or `"int8"` (bitsandbytes, with a bf16 basis),
            for all matrices, embeddings included. `"auto"` is bf16 for half-precision weights, and else float32.
        decomposition: `"sketch"`, the default for `"muon"`, is a randomised SVD that finds 3 r directions to draw
            from. The paper's rules draw from all m, by `"gram"`: the eigenvectors of G Gᵀ, with singular values below
            about a thousandth of the largest taken as zero. In the top subspace they use the slow `"svd"`, and
            `"adam"` then follows `galore-torch` step for step.
        target_modules: Regular expressions, searched in parameter names, that choose the matrices to project.
        per_layer: Update each parameter during the backward pass and free its gradient at once. This rules out
            gradient accumulation, clipping, fp16 scaling and several processes, and refuses a trainer with any of them.
            A non-finite gradient skips only its own parameter. After a plain loop, delete the optimizer before
            another takes over.
        betas: Adam's.
        eps: Adam's.
        weight_decay: Each step ends with W ← (1 − lr · weight_decay) · W.
        seed: For the sampling, and for rounding to half precision. It must be the same on all ranks.
    """

    _name = "sara"
    _target_modules: Sequence[str] | str | None = None
    _expects_backward, _train_was_called = True, False
    _rules = ADAM_RULES | {
        "rank": optional(COUNT),
        "update_interval": COUNT,
        "scale": optional(POSITIVE),
        "subspace": one_of("sampled", "top", "random"),
        "inner": one_of(*INNER),
        "residual": optional(SWITCH),
        "moments": one_of(None, "keep", "transport"),
        "state_dtype": one_of("auto", "float32", "bfloat16", "int8"),
        "decomposition": one_of(None, "sketch", "gram", "svd"),
    }

    def __init__(
        self,
        params: Parameters,
        lr: float,
        rank: int | None = 128,
        update_interval: int = 200,
        scale: float | None = None,
        *,
        subspace: Literal["sampled", "top", "random"] = "sampled",
        inner: Literal["muon", "adam", "adafactor", "adam_mini", "adam_8bit"] = "muon",
        residual: bool | None = None,
        moments: Literal["keep", "transport"] | None = None,
        state_dtype: Literal["auto", "float32", "bfloat16", "int8"] = "auto",
        decomposition: Literal["sketch", "gram", "svd"] | None = None,
        target_modules: Sequence[str] | str | None = None,
        per_layer: bool = False,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        seed: int = 0,
    ) -> None:
        defaults = {
            "lr": lr,
            "rank": rank,
            "update_interval": update_interval,
            "scale": scale,
            "subspace": subspace,
            "inner": inner,
            "residual": residual,
            "moments": moments,
            "state_dtype": state_dtype,
            "decomposition": decomposition,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "seed": seed,
        }
        SWITCH.check("per_layer", per_layer)
        self._per_layer, self._target_modules = per_layer, target_modules
        super().__init__(make_groups(params, target_modules), defaults, params)
        self._attach()

    def _attach(self) -> None:
        self._replicas, self._refresh_sync, self._hooks = Replicas(self), RefreshSync(), Hooks()
        self._hooked: dict[Tensor, Slot] = {}
        # Per-layer mode: the parameters that this step has dealt with, and whether their gradient was finite.
        self._seen: dict[Tensor, bool] = {}
        self._hook_parameters()

    def _check_options(self, options: Group) -> None:
        super()._check_options(options)
        if "update_proj_gap" in options:
            raise ValueError("`update_proj_gap` is galore-torch's option, not SARA's. Call it `update_interval`.")
        if "proj_type" in options:
            raise ValueError("`proj_type` is galore-torch's option, not SARA's. The shorter side is always projected.")
        if options["inner"] == "adam_8bit" or options["state_dtype"] == "int8":
            bitsandbytes()

    def _sharding_obstacle(self, slot: Slot) -> str | None:
        return "`per_layer` would step before the ranks' gradients are averaged. Remove it" if self._per_layer else None

    def _options(self) -> dict[str, Any]:
        return {**super()._options(), "per_layer": self._per_layer, "target_modules": self._target_modules}

    def subspaces(self) -> dict[str, Tensor]:
        """The current subspaces. A later refresh leaves these tensors as they are.

        Returns:
            Each projected parameter's basis, as orthonormal columns, by the parameter's name.
        """
        states = {slot.name: self.state.get(slot.weight, {}) for slot in self._slots()}
        return {name: state["basis"] for name, state in states.items() if "basis" in state}

    def subspace_overlap(self, anchor: Mapping[str, Tensor] | None = None) -> float | None:
        """How much each current basis P shares with an earlier one, Q.

        Args:
            anchor: An earlier result of `subspaces()`. By default Q is the basis before the latest refresh.

        Returns:
            The mean of ‖PᵀQ‖² / r over the projected matrices, from 0 to 1; None until there is a Q.
        """
        if anchor is None:
            values = [state["overlap"] for state in self.state.values() if "overlap" in state]
        else:
            values = [overlap(basis, anchor[name]) for name, basis in self.subspaces().items() if name in anchor]
        return torch.stack([value.to(values[0].device) for value in values]).nanmean().item() if values else None

    def train(self) -> None:
        if self._per_layer and (trainer := calling_trainer()):  # which would clip gradients that are gone
            check_per_layer(trainer.args)
        self._train_was_called = self._expects_backward = True
        if is_distributed():
            self._replicas.search()

    def _step(self, slots: list[Slot]) -> None:
        self._replicas.stop_searching()
        if not self._per_layer:
            self._prepare_gradients(slots)
            non_finite = first_non_finite(slots)
            self._update(slots if non_finite is None else [])  # with none as well, since other ranks may be waiting
            self._count_step(non_finite and f"the gradient of {non_finite.name}")
            return
        self._hook_parameters()
        self._expects_backward = True
        for slot in slots:  # unfrozen or added since the last step
            self._update_during_backward(slot.weight)
        # A loop that calls `train` will do so again, so a backward pass without that call is another optimizer's.
        self._expects_backward = not self._train_was_called
        self._train_was_called = False
        seen, self._seen = self._seen, {}
        self._check_coverage(bool(seen))
        non_finite = next((self._hooked[weight] for weight, is_finite in seen.items() if not is_finite), None)
        self._count_step(non_finite and f"the gradient of {non_finite.name}")

    def _hook_parameters(self) -> None:
        for slot in self._slots():
            if self._per_layer and slot.weight.requires_grad:
                if slot.weight not in self._hooked:
                    self._hooks.add(slot.weight.register_post_accumulate_grad_hook, self._update_during_backward)
                self._hooked[slot.weight] = slot  # anew each time, as loading a state replaces the groups

    @torch.no_grad()
    def _update_during_backward(self, weight: Tensor) -> None:
        if not self._expects_backward:
            return
        if self._replicas.wrapper is not None:
            raise ValueError("`per_layer=True` would update each rank with its own gradient. Remove it to use DDP.")
        if weight in self._seen:
            raise ValueError(
                "`per_layer=True` cannot accumulate gradients, but a second backward pass came before `step`. Remove "
                "it, or set `gradient_accumulation_steps=1`."
            )
        slot = self._hooked[weight]
        # In pieces, since a CPU would copy all of a half-precision gradient to float32, just as memory peaks.
        pieces = gradient(slot).reshape(-1).split(_CPU_STACK if weight.is_cpu else _GPU_STACK)
        self._seen[weight] = bool(local_norms(pieces).norm().isfinite())
        if self._seen[weight]:
            with without_autocast(weight):
                self._update([slot])
        weight.grad = None

    def _update(self, slots: list[Slot]) -> None:
        projected = [slot for slot in slots if is_projected(slot)]
        for slot in projected:
            self._allocate(slot)
        self._refresh(projected)
        for members in self._alike([slot for slot in slots if not is_projected(slot)], by_shape=False):
            self._update_whole(members)
        for members in self._alike(projected, by_shape=True):
            weight = members[0].weight
            count = max(1, (_CPU_STACK if weight.is_cpu else _GPU_STACK) // weight.numel())
            for first in range(0, len(members), count):
                self._update_projected(members[first : first + count])

    def _allocate(self, slot: Slot) -> None:
        """Make the state before any temporary. Made between them, it would pin the memory that they leave."""
        weight, state = slot.weight, self.state[slot.weight]
        if state or group_of(weight) is not None:
            return
        *experts, side, rank = basis_shape(weight, slot.group["rank"])
        state["basis"] = weight.new_empty((*experts, side, rank), dtype=float_dtype(slot.group["state_dtype"], weight))
        if slot.group["inner"] == "muon" and (dtype := _moment_dtype(slot)) != torch.uint8:
            state["exp_avg"] = weight.new_zeros((*experts, rank, max(weight.shape[-2:])), dtype=dtype)

    def _alike(self, slots: list[Slot], by_shape: bool) -> list[list[Slot]]:
        """The slots that can step together, in the same order on every rank."""
        found = defaultdict(list)
        for slot in slots:
            weight = slot.weight
            layout = by_shape and (weight.shape, weight.dtype, weight.device, group_of(weight))
            found[id(slot.group), self._steps_taken(slot), layout].append(slot)
        return list(found.values())

    def _update_whole(self, slots: list[Slot]) -> None:
        group, step, tensors = slots[0].group, self._steps_taken(slots[0]) + 1, []
        # AdamW decays before its step, and adds eps after the bias correction. These values give GaLore's step.
        shrink = 1 - float(group["lr"]) * group["weight_decay"]
        options = {
            "lr": float(group["lr"]) * shrink,
            "betas": group["betas"],
            "eps": group["eps"] / math.sqrt(1 - group["betas"][1] ** step),
            "weight_decay": group["weight_decay"] / shrink,
        }
        for slot in slots:
            state, is_large = self.state[slot.weight], slot.weight.ndim > 1
            if is_large and group["state_dtype"] == "int8":
                state["step"] = step
                adamw_8bit_update(slot.part, gradient(slot), state, self._seed(slot), **options)
                continue
            if is_large and step == 1:
                dtype = float_dtype(group["state_dtype"], slot.weight)
                state.update({name: slot.part.new_zeros(slot.part.shape, dtype=dtype) for name in ADAM_MOMENTS})
            tensors.append(self._adam_tensors(slot))
        adamw_update(tensors, **options)

    def _update_projected(self, slots: list[Slot]) -> None:
        """Step matrices of one shape as one stack."""
        weight, group, step = slots[0].weight, slots[0].group, self._steps_taken(slots[0]) + 1
        states, seeds = [self.state[slot.weight] for slot in slots], [self._seed(slot) for slot in slots]
        dtype, flipped, is_gathered = working_dtype(weight), is_flipped(weight), _needs_whole_gradient(slots[0])
        grads = [_whole_gradient(slot) if is_gathered else gradient(slot) for slot in slots]
        basis = stacked([state["basis"] for state in states], dtype)
        # Ranks split the rows of a matrix, but hold whole experts.
        ranks = None if is_gathered or weight.ndim == 3 else group_of(weight)
        if ranks is not None and not flipped:
            basis = basis[:, own_rows(weight)]
        stack = Stack(stacked(grads, dtype), basis, flipped, min(weight.shape[-2:]), ranks)

        moments = load_moments(states, dtype)
        factor = apply_rule(stack, moments, group, step)
        store_moments(states, moments, _moment_dtype(slots[0]), seeds)
        for state in states:
            state["step"] = step

        steps = unstacked(stack.values, len(slots), grads[0])
        if is_gathered:
            steps = [whole_step[own_rows(weight)] for whole_step in steps]
        lr = float(group["lr"])
        shrink = 1 - lr * group["weight_decay"]
        add_scaled([slot.part for slot in slots], steps, -lr * factor * shrink, seeds, shrink)

    def _refresh(self, slots: list[Slot]) -> None:
        """Give a new basis to those that are due. Ranks that share a matrix split the work, and so get equal bases."""
        due = [slot for slot in slots if self._steps_taken(slot) % slot.group["update_interval"] == 0]
        shared: dict[Any, list[Slot]] = {}
        for slot in due:
            if (ranks := group_of(slot.weight)) is not None:
                shared.setdefault(ranks, []).append(slot)
        if (wrapper := self._replicas.wrapper) is not None:
            unsharded = [slot for slot in due if group_of(slot.weight) is None]
            common = self._refresh_sync.common(wrapper, unsharded, self._steps_without_refresh(slots))
            shared.setdefault(wrapper.process_group, []).extend(common)
        alone = {slot.weight: slot for slot in due}
        for ranks, members in shared.items():
            for slot, basis in shared_bases(members, ranks, self._choose_basis):
                self._set_basis(alone.pop(slot.weight), basis)
        for slot in alone.values():
            self._set_basis(slot, self._choose_basis(slot, _whole_gradient(slot)))

    def _steps_taken(self, slot: Slot) -> int:
        return self.state.get(slot.weight, {}).get("step", 0)

    def _steps_without_refresh(self, stepping: list[Slot]) -> int:
        """After this step, which the matrices in `stepping` take."""
        weights = {slot.weight for slot in stepping}
        waits = [
            -(self._steps_taken(slot) + (slot.weight in weights)) % slot.group["update_interval"]
            for slot in self._trained()
            if is_projected(slot)
        ]
        return min(waits, default=self.defaults["update_interval"] - 1)

    def _choose_basis(self, slot: Slot, grad: Tensor) -> Tensor:
        group = slot.group
        generator = torch.Generator().manual_seed(self._seed(slot, "subspace"))
        grad = grad.to(working_dtype(slot.weight))
        return choose_basis(grad, group["rank"], group["subspace"], decomposition_of(group), generator)

    def _set_basis(self, slot: Slot, basis: Tensor) -> None:
        group, state = slot.group, self.state[slot.weight]
        if basis.ndim == 3 and not _needs_whole_gradient(slot):  # a rank keeps the bases of its own experts
            basis = basis[own_rows(slot.weight)].clone()
        if self._steps_taken(slot) == 0 and "basis" in state:
            state["basis"].copy_(basis)
            return
        if "basis" in state:
            state["overlap"] = overlap(basis, state["basis"])
            if transports(group) and "exp_avg" in (moments := load_moments([state], basis.dtype)):
                rotation = stacked([basis.mT @ state["basis"].to(basis.dtype)], basis.dtype)
                moved = {"exp_avg": rotation @ moments["exp_avg"]}
                store_moments([state], moved, _moment_dtype(slot), [self._seed(slot, "transport")])
        state["basis"] = basis.to(float_dtype(group["state_dtype"], slot.weight))

    def _split_axis(self, key: str, slot: Slot) -> int | None:
        return projected_axis(key, slot.weight, slot.group) if is_projected(slot) else 0

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "hf_optim" in state_dict:  # a state from before `state_dtype` is in float32
            header, former = state_dict["hf_optim"], {"state_dtype": "float32"}
            state_dict = state_dict | {
                "hf_optim": header | {"options": former | header["options"]},
                "param_groups": [former | group for group in state_dict["param_groups"]],
            }
        super().load_state_dict(state_dict)
        self._hook_parameters()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_per_layer": self._per_layer, "_target_modules": self._target_modules}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "_hooks"):  # a copy
            self._attach()


def projected_axis(key: str, weight: Tensor, group: Group) -> int | None:
    """The axis along which SARA splits this part of a projected matrix's state; None if each rank has all of it."""
    if not works_on_shards(group):
        return None
    if weight.ndim == 3:  # each expert has its own basis and moments
        return 0
    return 1 if is_flipped(weight) and key != "basis" else None


def _whole_gradient(slot: Slot) -> Tensor:
    assert slot.weight.grad is not None
    return whole(slot.weight.grad)


def _needs_whole_gradient(slot: Slot) -> bool:
    return group_of(slot.weight) is not None and not works_on_shards(slot.group)


def _moment_dtype(slot: Slot) -> torch.dtype:
    if slot.group["state_dtype"] == "int8" or slot.group["inner"] == "adam_8bit":
        return torch.uint8
    return float_dtype(slot.group["state_dtype"], slot.weight)
