"""SARA (Zhang, Yin, Wang and others, NeurIPS 2025): low-rank Adam in sampled subspaces."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from hf_optim.optim.base import GradientOptimizer, Hooks, Replicas, first_non_finite, gradient
from hf_optim.optim.precision import adamw_update, add_scaled, widened, without_autocast, working_dtype
from hf_optim.optim.sara.subspace import (
    INNER,
    RefreshSync,
    bitsandbytes,
    choose_basis,
    corrected_eps,
    fira_residual,
    is_flipped,
    overlap,
    shared_bases,
    transport_momentum,
    upright,
)
from hf_optim.optim.state import (
    Group,
    Parameters,
    Slot,
    as_list,
    calling_trainer,
    check_per_layer,
    is_named,
    usual_groups,
)
from hf_optim.utils.options import ADAM_RULES, COUNT, POSITIVE, SWITCH, one_of, optional
from hf_optim.utils.shards import group_of, is_distributed, own_rows, summed, whole

# Embeddings and output heads, for parameters known only by name and for heads that the model does not declare.
_UNPROJECTED = re.compile(r"embed|(^|\.)(wte|wpe|shared|lm_head|head|score|classifier|qa_outputs)\.")

# The inner optimizers that treat each element alone, so that a rank can step its own rows.
ELEMENT_WISE = ("adam", "adam_8bit")


def _is_matrix(weight: Tensor) -> bool:
    """Or a stack of them, as experts' weights are."""
    return weight.ndim in (2, 3) and min(weight.shape) > 1


def _projected_names(
    named: list[tuple[str, Tensor]], model: nn.Module | None, target_modules: Sequence[str] | str | None
) -> set[str]:
    matrices = {name: weight for name, weight in named if _is_matrix(weight)}
    if target_modules is not None:
        patterns = [target_modules] if isinstance(target_modules, str) else target_modules
        return {name for pattern in patterns for name in _matches(pattern, matrices)}
    excluded = set() if model is None else _embeddings_and_convolutions(model)
    return {name for name, weight in matrices.items() if id(weight) not in excluded and not _UNPROJECTED.search(name)}


def _matches(pattern: str, matrices: dict[str, Tensor]) -> list[str]:
    names = [name for name, weight in matrices.items() if weight.requires_grad]
    try:
        found = [name for name in matrices if re.search(pattern, name)]
    except (re.error, TypeError) as error:
        raise ValueError(f"{pattern!r} in `target_modules` is not a regular expression: {error}.") from error
    if set(found).isdisjoint(names):
        raise ValueError(f"{pattern!r} in `target_modules` matches no matrix among the trained, such as {names[1:4]}.")
    return found


def _embeddings_and_convolutions(model: nn.Module) -> set[int]:
    modules = [module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag | nn.Conv1d)]
    head = getattr(model, "get_output_embeddings", lambda: None)()
    return {id(weight) for module in [*modules, head] if module is not None for weight in module.parameters()}


class SARA(GradientOptimizer):
    """Keeps each matrix's moments in a subspace of rank r, sampled anew from the gradient every so often.

    The basis P holds r singular vectors of the gradient G, drawn in proportion to their singular values. Each step is

        W ← W − lr · scale · P · inner(Pᵀ G),    then W ← (1 − lr · weight_decay) · W

    Embeddings, output heads and vectors take Adam steps at the unscaled `lr`. As in GaLore, `eps` is added before
    the bias correction, and the decay follows the step.

    Args:
        params: A model, named parameters, parameters or groups. Without names, every matrix is projected, unless
            its group has `rank=None`.
        lr: The learning rate.
        rank: r. It is capped at the matrix's shorter side.
        update_interval: Optimizer steps between two refreshes of the subspace.
        scale: The factor on the step of projected matrices.
        subspace: `"sampled"` (SARA), `"top"` (GaLore) or `"random"` (GoLore).
        inner: `"adam"`, `"adafactor"`, `"adam_mini"` or `"adam_8bit"`. Adafactor takes its momentum from `betas[0]`.
        residual: Also step along the part of G outside the subspace, as Fira does.
        moments: At a refresh, `"keep"` them as they are, or `"transport"` the first into the new basis.
        decomposition: `"gram"` or the slower `"svd"`. By default `"svd"` for the top subspace, which then follows
            `galore-torch` step for step, and otherwise `"gram"`.
        target_modules: Regular expressions, searched in parameter names, that choose the matrices to project.
        per_layer: Update each parameter during the backward pass and free its gradient at once. This rules out
            gradient accumulation, clipping, fp16 scaling and several processes, and refuses a trainer with any of them.
        betas: Adam's.
        eps: Adam's.
        weight_decay: As above.
        seed: For the sampling, and the rounding of half-precision weights. It must be the same on all ranks.
    """

    _name = "sara"
    _target_modules: Sequence[str] | str | None = None
    _expects_backward, _train_was_called = True, False
    _rules = ADAM_RULES | {
        "rank": optional(COUNT),
        "update_interval": COUNT,
        "scale": POSITIVE,
        "subspace": one_of("sampled", "top", "random"),
        "inner": one_of(*INNER),
        "residual": SWITCH,
        "moments": one_of("keep", "transport"),
        "decomposition": one_of(None, "gram", "svd"),
    }

    def __init__(
        self,
        params: Parameters,
        lr: float,
        rank: int | None = 128,
        update_interval: int = 200,
        scale: float = 0.25,
        *,
        subspace: Literal["sampled", "top", "random"] = "sampled",
        inner: Literal["adam", "adafactor", "adam_mini", "adam_8bit"] = "adam",
        residual: bool = False,
        moments: Literal["keep", "transport"] = "keep",
        decomposition: Literal["gram", "svd"] | None = None,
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
            "decomposition": decomposition,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "seed": seed,
        }
        SWITCH.check("per_layer", per_layer)
        self._per_layer, self._target_modules = per_layer, target_modules
        super().__init__(_groups(params, target_modules), defaults, params)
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
        if options["inner"] == "adam_8bit":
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
        self._seen[weight] = first_non_finite([slot]) is None
        if self._seen[weight]:
            with without_autocast(weight):
                self._update([slot])
        weight.grad = None

    def _update(self, slots: list[Slot]) -> None:
        self._refresh([slot for slot in slots if _is_projected(slot)])
        for slot in slots:
            if _is_projected(slot):
                self._update_projected(slot)
            else:
                self._update_whole(slot)

    def _update_whole(self, slot: Slot) -> None:
        group, tensors = slot.group, self._adam_tensors(slot)
        # AdamW decays before its step. With these two values that comes to the same as decaying after it.
        shrink = 1 - group["lr"] * group["weight_decay"]
        lr, decay = group["lr"] * shrink, group["weight_decay"] / shrink
        adamw_update([tensors], lr=lr, betas=group["betas"], eps=corrected_eps(group, tensors.step), weight_decay=decay)

    def _update_projected(self, slot: Slot) -> None:
        group, state = slot.group, self.state[slot.weight]
        state["step"] = state.get("step", 0) + 1
        dtype, shrink = working_dtype(slot.weight), 1 - float(group["lr"]) * group["weight_decay"]
        if _needs_whole_gradient(slot):
            full = _whole_gradient(slot).to(dtype)
            change = torch.zeros_like(full)
            self._descend(slot, change, full, shrink)
            add_scaled(slot.part, change[own_rows(slot.weight)], 1.0, self._seed(slot), shrink)
        else:
            with widened(slot.part, self._seed(slot)) as weight:
                self._descend(slot, weight, gradient(slot).to(dtype), shrink)

    def _descend(self, slot: Slot, weight: Tensor, grad: Tensor, shrink: float) -> None:
        """`weight` and `grad` are whole, or one rank's rows."""
        group, state, flipped = slot.group, self.state[slot.weight], is_flipped(slot.weight)
        basis, scale = state["basis"], group["scale"]
        # Rows of the side that is not projected need nothing from other ranks, and their moments are sharded too.
        if weight.ndim == 2 and not flipped and group_of(slot.weight) is not None and not _needs_whole_gradient(slot):
            basis = basis[own_rows(slot.weight)]
            projected = summed(basis.mT @ grad, slot.weight)
        else:
            projected = _project(grad, basis, flipped)
        direction, correction = INNER[group["inner"]](projected, state, group)
        size = -float(group["lr"]) * correction * shrink
        _add_product(weight, basis, direction, flipped, size * scale, shrink)
        if group["residual"]:
            residual = _add_product(grad.clone(), basis, projected, flipped, -scale)
            upright(weight).add_(fira_residual(upright(residual), projected, direction, state), alpha=size)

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
            if _is_projected(slot)
        ]
        return min(waits, default=self.defaults["update_interval"] - 1)

    def _choose_basis(self, slot: Slot, grad: Tensor) -> Tensor:
        group = slot.group
        decomposition = group["decomposition"] or ("svd" if group["subspace"] == "top" else "gram")
        generator = torch.Generator().manual_seed(self._seed(slot, "subspace"))
        grad = grad.to(working_dtype(slot.weight))
        return choose_basis(grad, group["rank"], group["subspace"], decomposition, generator)

    def _set_basis(self, slot: Slot, basis: Tensor) -> None:
        group, state = slot.group, self.state[slot.weight]
        if basis.ndim == 3 and not _needs_whole_gradient(slot):  # a rank keeps the bases of its own experts
            basis = basis[own_rows(slot.weight)].clone()
        if "basis" in state:
            state["overlap"] = overlap(basis, state["basis"])
            if group["moments"] == "transport":
                transport_momentum(state, basis.mT @ state["basis"])
        state["basis"] = basis

    def _split_axis(self, key: str, slot: Slot) -> int | None:
        return projected_axis(key, slot.weight, slot.group) if _is_projected(slot) else 0

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._hook_parameters()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_per_layer": self._per_layer, "_target_modules": self._target_modules}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "_hooks"):  # a copy
            self._attach()


def _groups(params: Parameters, target_modules: Sequence[str] | str | None) -> list[Any]:
    entries = as_list(params)
    if not is_named(entries):
        if target_modules is not None:
            raise ValueError("`target_modules` needs names. Pass the model, or `model.named_parameters()`.")
        return entries
    chosen = _projected_names(entries, params if isinstance(params, nn.Module) else None, target_modules)
    return usual_groups(entries, lambda name, weight: {} if name in chosen else {"rank": None})


def _is_projected(slot: Slot) -> bool:
    return slot.group["rank"] is not None and _is_matrix(slot.weight)


def projected_axis(key: str, weight: Tensor, group: Group) -> int | None:
    """The axis along which SARA splits this part of a projected matrix's state; None if each rank has all of it."""
    if group["residual"] or group["inner"] not in ELEMENT_WISE:
        return None
    if weight.ndim == 3:  # each expert has its own basis and moments
        return 0
    return 1 if is_flipped(weight) and key != "basis" else None


def _whole_gradient(slot: Slot) -> Tensor:
    assert slot.weight.grad is not None
    return whole(slot.weight.grad)


def _needs_whole_gradient(slot: Slot) -> bool:
    """Variants that take statistics across rows need the whole gradient on each rank."""
    return group_of(slot.weight) is not None and (slot.group["residual"] or slot.group["inner"] not in ELEMENT_WISE)


def _project(matrix: Tensor, basis: Tensor, flipped: bool) -> Tensor:
    """basisᵀ · upright(matrix). On a CPU the transposed product is quicker, even with the copy."""
    return ((matrix if flipped else matrix.mT) @ basis).mT.contiguous()


def _add_product(
    matrix: Tensor, basis: Tensor, coordinates: Tensor, flipped: bool, scale: float, shrink: float = 1.0
) -> Tensor:
    """upright(matrix) ← shrink · upright(matrix) + scale · basis @ coordinates, with no temporary of its size."""
    factors = (coordinates.mT, basis.mT) if flipped else (basis, coordinates)
    return (matrix.addmm_ if matrix.ndim == 2 else matrix.baddbmm_)(*factors, beta=shrink, alpha=scale)
