"""The limit: its options, the retained rows' losses, and iDB-PD's barrier around any optimizer's step."""

import copy
import hashlib
import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm.auto import tqdm
from transformers import TrainerCallback, TrainingArguments
from trl import SFTConfig

from hf_optim.optim import PaZO
from hf_optim.optim.names import optimizer_class
from hf_optim.optim.perturbing import PerturbingOptimizer
from hf_optim.scoring.architecture import keep_4bit_layout
from hf_optim.solvers.sip import inner, multiplier, proportional_travel, robust_loss, worst_case_weights
from hf_optim.trainers.arguments import copied_fields
from hf_optim.trainers.long_rows import UNSCORED
from hf_optim.trainers.optimizers import layers_of
from hf_optim.trainers.sft import NamedOptimizerSFTConfig
from hf_optim.trainers.sharding import refuse_sharding
from hf_optim.trainers.upstream import prepared_rows
from hf_optim.utils.options import COUNT, NOT_NEGATIVE, NUMBER, POSITIVE, POSITIVE_SHARE, WHOLE, option, optional
from hf_optim.utils.ranks import require_same_on_all_ranks

# The config of training under a limit on the retained data's loss.

_OWN_BACKWARD = "it does not apply the whole gradient in one step, at the weights where it was taken"
UNFIT_OPTIMIZERS = (PerturbingOptimizer, PaZO)
_UNFIT_OPTIM = ("lomo", "layerwise", "schedule_free")


@dataclass
class ConstrainedConfig(NamedOptimizerSFTConfig):
    """`trl.SFTConfig` with a limit on the robust loss of the retained rows, in nats per token."""

    _unsupported = NamedOptimizerSFTConfig._unsupported | {
        "fp16": "the retained rows' gradient has no loss scaling, which bf16 does not need",
        "torch_compile": "the retained batches would be compiled again and again",
    }

    loss_limit: float | None = option(None, "The limit. By default, see `allowed_increase`.")
    allowed_increase: float = option(0.0, "Without `loss_limit`: the share by which the robust and mean loss may rise.")
    limit_tolerance: float = option(0.01, "The share by which steps before the last may exceed the limit uncorrected.")
    regularization: float = option(0.1, "Near 0 the robust loss is the worst row's; for large values, the rows' mean.")
    barrier_share: float = option(0.5, "The share of a violation that a step removes, or of the room that it may use.")
    max_corrections: int = option(3, "Extra moves towards the limit after a step that ends beyond the tolerance.")
    retained_batch_size: int = option(8, "Retained rows in one pass on one device. It affects only memory and speed.")

    def _check(self) -> None:
        optional(POSITIVE).check("loss_limit", self.loss_limit)
        NUMBER.check("allowed_increase", self.allowed_increase)
        NOT_NEGATIVE.check("limit_tolerance", self.limit_tolerance)
        POSITIVE.check("regularization", self.regularization)
        POSITIVE_SHARE.check("barrier_share", self.barrier_share)
        WHOLE.check("max_corrections", self.max_corrections)
        COUNT.check("retained_batch_size", self.retained_batch_size)
        if self.allowed_increase <= -1:
            raise ValueError(f"`allowed_increase` must be above -1, got {self.allowed_increase}.")
        if self.loss_limit is not None and self.allowed_increase:
            raise ValueError("Both `loss_limit` and `allowed_increase` are set. Remove one of them.")
        refuse_sharding(self, "the barrier needs whole gradients")
        if any(part in str(self.optim).lower() for part in _UNFIT_OPTIM):
            raise unfit_optimizer(f"`optim={getattr(self.optim, 'value', self.optim)!r}`")
        if self._named_optimizer and issubclass(optimizer_class(self._named_optimizer), UNFIT_OPTIMIZERS):
            raise unfit_optimizer(f"`optimizer={self.optimizer!r}`")
        super()._check()


def unfit_optimizer(name: str) -> ValueError:
    return ValueError(f"{name} is not supported: {_OWN_BACKWARD}. Choose another optimizer.")


def as_constrained_config(args: TrainingArguments) -> ConstrainedConfig:
    if isinstance(args, ConstrainedConfig):
        return args
    if isinstance(args, SFTConfig):
        return ConstrainedConfig._adopt(args, loss_limit=None)
    if not isinstance(args, TrainingArguments):
        raise TypeError(f"`args` must be a `ConstrainedConfig` or an `SFTConfig`, not {type(args).__name__}.")
    # As TRL does it, since `SFTConfig` has defaults of its own to settle.
    given = copied_fields(args)
    return ConstrainedConfig(**{item.name: given[item.name] for item in fields(TrainingArguments) if item.init})


# The retained rows: their losses, and the gradient of a weighted sum of them.

_CONTENT = "\ue000"  # stands in for a message; no template holds this character


def as_groups(retained: Any) -> dict[str, Dataset]:
    """By the name that an error gives each."""
    is_grouped = isinstance(retained, Mapping) and retained
    groups = {f"`retained_dataset[{name!r}]`": rows for name, rows in retained.items()} if is_grouped else {}
    for name, rows in (groups := groups or {"`retained_dataset`": retained}).items():
        if not isinstance(rows, Dataset):
            raise TypeError(
                f"{name} must be a `datasets.Dataset`, as each step reads all of it; got a {type(rows).__name__}. Make "
                "one with `Dataset.from_list` or `load_dataset`."
            )
        if len(rows) == 0:
            raise ValueError(f"{name} has no rows. Add some.")
        if {"image", "images"} & set(rows.column_names):
            raise ValueError(f"{name} has images, but only text can be retained. Remove them.")
    return groups


class RetainedRows:
    """A case is what the worst is taken over: a row, or a group of rows. A row's loss is the mean over its tokens.

    With `text_only`, those leave out EOS and the chat template. A model learns them from any training rows, and their
    fall would hide a rise of the loss on the text.
    """

    def __init__(self, trainer: Any, retained: Any, formatting_func: Any, text_only: bool) -> None:
        self._trainer, self.text_only = trainer, text_only
        groups = [_tokenised(trainer, *group, formatting_func, text_only) for group in as_groups(retained).items()]
        self._rows = [row for group in groups for row in group]
        self.names = [str(name) for name in retained] if isinstance(retained, Mapping) else None
        sizes = [len(group) for group in groups] if self.names else [1] * len(self._rows)
        self._sizes = torch.tensor(sizes)
        self._case_of = torch.arange(len(sizes)).repeat_interleave(self._sizes)
        self.digest = hashlib.sha256(repr((sizes, self._rows)).encode()).hexdigest()
        require_same_on_all_ranks(self.digest, "`retained_dataset`")
        keep_4bit_layout(trainer.model)

    def __len__(self) -> int:
        return len(self._rows)

    @torch.no_grad()
    def losses(self) -> Tensor:
        """Each case's, in float64 on the CPU."""
        found = torch.zeros(len(self), device=self._trainer.args.device)
        with self._without_dropout():
            for batch in self._own_batches(list(range(len(self)))):
                found[batch] = self._losses_of(batch).to(found)
        by_row = self._trainer.accelerator.reduce(found, "sum").cpu().double()
        return torch.zeros(len(self._sizes), dtype=by_row.dtype).index_add_(0, self._case_of, by_row) / self._sizes

    @torch.enable_grad()
    def gradient(self, case_weights: Tensor, parameters: list[Tensor]) -> list[Tensor]:
        """Of Σ weight · loss. Cases without weight, often the most, cost nothing."""
        weights = (case_weights / self._sizes)[self._case_of]
        total = [torch.zeros_like(parameter) for parameter in parameters]
        with self._without_dropout():
            for batch in self._own_batches(weights.nonzero()[:, 0].tolist()):
                losses = self._losses_of(batch)
                parts = torch.autograd.grad(losses @ weights[batch].to(losses), parameters, materialize_grads=True)
                for summed, part in zip(total, parts, strict=True):
                    summed.add_(part)
        return self._trainer.accelerator.reduce(total, "sum") if self._trainer.args.world_size > 1 else total

    def _own_batches(self, indices: list[int]) -> Iterator[list[int]]:
        args = self._trainer.args
        own = sorted(indices, key=lambda index: -len(self._rows[index][0]))[args.process_index :: args.world_size]
        size, is_quiet = args.retained_batch_size, args.disable_tqdm or args.process_index > 0
        for start in tqdm(range(0, len(own), size), "Retained rows", delay=10, leave=False, disable=is_quiet):
            yield own[start : start + size]

    def _losses_of(self, batch: list[int]) -> Tensor:
        ids, labels = ([torch.tensor(self._rows[index][part]) for index in batch] for part in (0, 1))
        inputs = {
            "input_ids": pad_sequence(ids, batch_first=True),
            "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], batch_first=True),
            "labels": pad_sequence(labels, batch_first=True, padding_value=UNSCORED),
        }
        # Past DDP's wrapper, which expects one backward pass on every rank for each forward pass.
        with self._trainer.accelerator.autocast():
            inputs = {name: grid.to(self._trainer.args.device) for name, grid in inputs.items()}
            output = self._trainer.model(**inputs, use_cache=False, fused_lm_head=True)
        return -output.log_probs.float().sum(1) / output.label_mask.sum(1)

    @contextmanager
    def _without_dropout(self) -> Iterator[None]:
        was_training = self._trainer.model.training
        self._trainer.model.eval()
        try:
            yield
        finally:
            self._trainer.model.train(was_training)


def _tokenised(
    trainer: Any, name: str, rows: Dataset, formatting_func: Any, text_only: bool
) -> list[tuple[list[int], list[int]]]:
    """Token ids and labels, as TRL makes them for evaluation rows, except that none is packed, cut or dropped."""
    uncut, limit = copy.copy(trainer.args), trainer._length_limit(trainer.args)
    uncut.max_length = None
    has_own_labels = "input_ids" in rows.column_names and "labels" in rows.column_names
    try:
        rows = prepared_rows(trainer, rows, uncut, formatting_func, "retained")
    except (KeyError, TypeError, AttributeError) as error:
        for column in (c for c in ("prompt", "completion", "messages", uncut.dataset_text_field) if c in rows.features):
            if None in (cells := list(rows.with_format(None)[column])):
                raise ValueError(f"Row {cells.index(None)} of {name} has no `{column}`. Fill it in.") from error
        raise ValueError(
            f"{name} has the columns {rows.column_names} and cannot be tokenised ({error!r}). Each row needs "
            f"`{uncut.dataset_text_field}`, `messages`, `prompt` and `completion`, or `input_ids`."
        ) from error
    pairs = [
        (row["input_ids"], _text_labels(trainer, row) if text_only and not has_own_labels else row["labels"])
        for row in rows.with_format(None)
    ]
    for index, (ids, labels) in enumerate(pairs):
        if limit is not None and len(ids) > limit:
            raise ValueError(
                f"Row {index} of {name} has {len(ids)} tokens, but `max_length` and the model's context allow {limit}. "
                "Shorten the row, or raise `max_length`."
            )
        if len(labels) != len(ids) or all(label == UNSCORED for label in labels[1:]):
            raise ValueError(f"Row {index} of {name} has no token to score, or not one label per token. Remove it.")
    return pairs


def _text_labels(trainer: Any, row: dict[str, Any]) -> list[int]:
    """The row's labels, without special tokens and whatever else its chat template wrote."""
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    special = {*tokenizer.all_special_ids, *(i for i, token in tokenizer.added_tokens_decoder.items() if token.special)}
    special.discard(None if tokenizer.unk_token_id == tokenizer.eos_token_id else tokenizer.unk_token_id)
    written = _template_tokens(trainer, tokenizer, row)
    return [UNSCORED if label in special or place in written else label for place, label in enumerate(row["labels"])]


def _template_tokens(trainer: Any, tokenizer: Any, row: dict[str, Any]) -> set[int]:
    """The places of tokens such as role names, a default system prompt and line breaks between turns."""
    turns = row["prompt"] + row["completion"] if "prompt" in row and "completion" in row else row.get("messages")
    if not isinstance(turns, list) or not tokenizer.is_fast:
        return set()
    tools = json.loads(row["tools"]) if isinstance(row.get("tools"), str) else row.get("tools")
    options = {"chat_template": trainer.chat_template, "tools": tools or None, **row.get("chat_template_kwargs", {})}
    blanked = [{**turn, "content": _CONTENT} if isinstance(turn.get("content"), str) else turn for turn in turns]
    text, frame = (trainer.processing_class.apply_chat_template(t, tokenize=False, **options) for t in (turns, blanked))
    found = re.fullmatch("(.*?)".join(map(re.escape, frame.split(_CONTENT))), text, re.DOTALL)
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    # Tool calls and reasoning are the row's own words, but stand outside its contents.
    has_more = any(value for turn in turns for key, value in turn.items() if key not in ("role", "content"))
    if has_more or found is None or encoded["input_ids"] != row["input_ids"]:
        return set()
    contents = [found.span(number + 1) for number in range(len(found.groups()))]
    return {
        place
        for place, (start, end) in enumerate(encoded["offset_mapping"])
        if not any(start < last and first < max(end, start + 1) for first, last in contents)
    }


# iDB-PD's barrier around any optimizer's step.

# The final corrections aim these shares below the limit, in turn. Newton steps that aim at the limit itself come ever
# closer and stay outside, and in bf16 a small move is lost in the noise.
_FINAL_MARGINS = (0.001, 0.004, 0.016)
_CORRECTIONS_PER_MARGIN = 7
_ROUNDING = 1e-6


class BarrierCallback(TrainerCallback):
    """The barrier is applied twice: to the gradient, so that momentum gathers along the limit and not against it, and
    to the step, which an adaptive optimizer has turned. With plain SGD the two amount to the solver's one.

    The robust loss rests on the hardest rows, so easier ones could be forgotten beneath it. The corrections therefore
    also keep the rows' mean within `allowed_increase`.

    Nothing but the initial losses outlasts a step without following from the weights, so resuming is exact.
    """

    def __init__(self, args: ConstrainedConfig, rows: RetainedRows) -> None:
        self._args, self.rows = args, rows
        self.initial_loss: float | None = None
        self.initial_mean: float | None = None
        self.losses: Tensor | None = None  # of the cases, at the present weights
        self.corrections = 0  # in the latest step

    @property
    def loss(self) -> float:
        return robust_loss(self.losses, self._args.regularization).item()

    @property
    def limit(self) -> float:
        start = self.loss if self.initial_loss is None else self.initial_loss
        return self._args.loss_limit or start * (1 + self._args.allowed_increase)

    @property
    def is_held(self) -> bool:
        return self.excess <= self._final_tolerance

    @property
    def excess(self) -> float:
        """The share by which the robust loss, or the mean, is over its limit."""
        return max(loss for loss, _ in self._constraints()) / self.limit - 1

    @property
    def _final_tolerance(self) -> float:
        """A run of an earlier release, which scored EOS too, may end within the tolerance."""
        return _ROUNDING if self.rows.text_only else self._args.limit_tolerance

    def _constraints(self) -> list[tuple[float, Tensor]]:
        """Each limited loss with the cases' weights in it, scaled so that its limit is `limit`."""
        assert self.losses is not None
        found = [(self.loss, worst_case_weights(self.losses, self._args.regularization))]
        if self.initial_mean and self._args.loss_limit is None:
            scale = self.limit / (self.initial_mean * (1 + max(self._args.allowed_increase, 0)))
            found.append((scale * self.losses.mean().item(), torch.full_like(self.losses, scale / len(self.losses))))
        return found

    def measure(self) -> None:
        losses = self.rows.losses()
        if not losses.isfinite().all():
            case = int((~losses.isfinite()).nonzero()[0])
            where = f"group {self.rows.names[case]!r}" if self.rows.names else f"row {case}"
            raise FloatingPointError(f"The loss of the retained {where} is not finite. Lower the learning rate.")
        self.losses = losses

    def on_train_begin(self, *args: Any, model: Any = None, optimizer: Any = None, **kwargs: Any) -> None:
        check_fit(optimizer)
        self._weights: list[Tensor] = [weight for weight in model.parameters() if weight.requires_grad]
        self._peak_rate = max(float(group.get("initial_lr", group["lr"])) for group in optimizer.param_groups)
        self.measure()
        if self.initial_loss is None:
            self.initial_loss = self.loss
            self.initial_mean = float(self.losses.mean()) if self.rows.text_only else None  # type: ignore[union-attr]

    @torch.no_grad()
    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self._normal, self._norm = self._gradient(worst_case_weights(self.losses, self._args.regularization))
        self._before = [weight.clone() for weight in self._weights]
        if self.loss > self.limit:
            for weight in (weight for weight in self._weights if weight.grad is None):
                weight.grad = torch.zeros_like(weight)
            gradients: list[Any] = [weight.grad for weight in self._weights]
            _add(gradients, self._normal, multiplier(inner(gradients, self._normal), self._norm, 0.0))

    @torch.no_grad()
    def on_optimizer_step(self, args: Any, state: Any, control: Any, optimizer: Any = None, **kwargs: Any) -> None:
        reach = self._reach(max(float(group["lr"]) for group in optimizer.param_groups))
        descent = [before.sub_(weight) for before, weight in zip(self._before, self._weights, strict=True)]
        travel = proportional_travel(self.loss - self.limit, self._norm, self._args.barrier_share, reach)
        _add(self._weights, self._normal, -multiplier(inner(descent, self._normal), self._norm, travel))
        del descent, self._before, self._normal
        self.measure()
        self.corrections = 0
        self._correct(reach, self._args.max_corrections, self._args.limit_tolerance, self.limit)
        if state.global_step + 1 == state.max_steps:  # before the last evaluation and checkpoint
            self.settle()

    @torch.no_grad()
    def settle(self) -> None:
        """Bring the final weights within the limit itself. The schedule's last rate may be too low to get there."""
        for margin in _FINAL_MARGINS if self._args.max_corrections else ():
            aim = self.limit * (1 - margin)
            self._correct(self._reach(self._peak_rate), _CORRECTIONS_PER_MARGIN, self._final_tolerance, aim)

    def _reach(self, rate: float) -> float:
        """The length of a step that moves every weight by the learning rate, as Adam's first one does."""
        return rate * math.sqrt(sum(weight.numel() for weight in self._weights))

    def _correct(self, reach: float, most: int, tolerance: float, aim: float) -> None:
        """Newton steps back to the limit, for what the linear model missed. One that does not help is undone."""
        for _ in range(most):
            if reach <= 0 or self.excess <= tolerance:
                return
            self.corrections += 1
            before, losses, violation = [weight.clone() for weight in self._weights], self.losses, self._violation(aim)
            over = [weights for loss, weights in self._constraints() if loss > aim]
            normal, norm = self._gradient(torch.stack(over).sum(0))
            travel = proportional_travel(violation, norm, 1.0, reach)
            _add(self._weights, normal, -multiplier(0.0, norm, travel))
            self.measure()
            if self._violation(aim) >= violation:
                for weight, earlier in zip(self._weights, before, strict=True):
                    weight.copy_(earlier)
                self.losses, reach = losses, travel / 4

    def _violation(self, aim: float) -> float:
        return sum(max(loss - aim, 0.0) for loss, _ in self._constraints())

    def _gradient(self, case_weights: Tensor) -> tuple[list[Tensor], float]:
        normal = self.rows.gradient(case_weights, self._weights)
        if not math.isfinite(norm := math.sqrt(inner(normal, normal))):
            raise FloatingPointError("The gradient of the retained loss is not finite. Lower the learning rate.")
        return normal, norm


def check_fit(optimizer: Any) -> None:
    for layer in layers_of(optimizer):
        if getattr(layer, "_per_layer", False):
            raise unfit_optimizer("`per_layer`")
        if isinstance(layer, UNFIT_OPTIMIZERS) or "ScheduleFree" in type(layer).__name__:
            raise unfit_optimizer(type(layer).__name__)


def _add(tensors: list[Tensor], others: list[Tensor], factor: float) -> None:
    for tensor, other in zip(tensors, others, strict=True) if factor else ():
        tensor.add_(other, alpha=factor)
