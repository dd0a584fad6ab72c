"""The reference: the policy as it was handed over, or a model given in its place."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from datasets import Dataset
from filelock import FileLock
from peft import PeftModel
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from trl import DPOConfig

from hf_optim.scoring.architecture import base_model
from hf_optim.scoring.cache import ScoringPass
from hf_optim.scoring.checkpoints import Checkpoint
from hf_optim.scoring.engine import Engine
from hf_optim.scoring.fingerprint import digest, digest_arithmetic, digest_code, digest_model, digest_tensors
from hf_optim.scoring.rendering import Encoded
from hf_optim.scoring.sources import Source, frozen_on
from hf_optim.trainers.preference.rows import REFERENCE_COLUMN, Row, Rows, examples_of, with_column
from hf_optim.trainers.preference.scores import by_row
from hf_optim.utils.files import atomic_path
from hf_optim.utils.shards import is_sharded, local, own_rows, reshard

_SNAPSHOT_VERSION = 1


class InitialPolicy:
    """Scores with the policy's initial weights by swapping them back in, so no second model is built.

    An adapter's initial weights stay in CPU memory. A full model's are read from its checkpoint if that holds exactly
    the same values, and are otherwise saved to the cache now. Of sharded weights, each rank minds its own rows.
    """

    def __init__(self, model: nn.Module, engine: Engine, cache_dir: Path, output_dir: Path) -> None:
        self._model = model
        self._engine = engine
        self.fingerprint, self.is_sharded = digest_model(model), is_sharded(model)
        self.code = digest_code(model)
        weights = self._trainable()
        self._names = list(weights)
        self._in_memory: dict[str, Tensor] = {}
        self._files: list[Path] = []
        if isinstance(model, PeftModel):
            self._in_memory = {name: weight.detach().to("cpu", copy=True) for name, weight in weights.items()}
            return
        self._files = _checkpoint_files(model, output_dir)
        if not self._is_stored(weights):
            self._save_snapshot(weights, cache_dir)

    @contextmanager
    def open(self) -> Iterator[Engine]:
        """The engine, with the initial weights in place. The trained ones wait on the CPU."""
        with ExitStack() as stack:
            stack.enter_context(frozen_on(self._model, self._engine.device))
            if digest_model(self._model) != self.fingerprint:
                stack.enter_context(_swapped(self._model, self._stored(), park=True))
                if digest_model(self._model) != self.fingerprint:
                    raise self._lost("the stored weights, or the model's frozen ones, have changed")
            yield self._engine

    def live_scores(self, examples: list[Encoded]) -> Tensor:
        with frozen_on(self._model, self._engine.device), _swapped(self._model, iter(self.live_weights.items())):
            return self._engine(self._engine.packer(examples)).logps

    @cached_property
    def live_weights(self) -> dict[str, Tensor]:
        with self.open():
            return {name: local(self._model.get_parameter(name)).detach().clone() for name in self._names}

    def _trainable(self) -> dict[str, Tensor]:
        return {name: local(weight) for name, weight in self._model.named_parameters() if weight.requires_grad}

    def _stored(self) -> Iterator[tuple[str, Tensor]]:
        yield from self._in_memory.items()
        prefix = base_model(self._model).base_model_prefix
        names = set(self._names)
        for file in self._files:
            try:
                with safe_open(file, "pt") as stored:
                    for key in stored.keys():  # noqa: SIM118
                        for name in names & {key, f"{prefix}.{key}"}:
                            tensor, weight = stored.get_tensor(key), self._model.get_parameter(name)
                            is_whole = isinstance(weight, DTensor) and tensor.shape == weight.shape
                            yield name, tensor[own_rows(weight)] if is_whole else tensor
            except (OSError, SafetensorError) as error:
                raise self._lost(f"{file} cannot be read") from error

    def _is_stored(self, weights: Mapping[str, Tensor]) -> bool:
        try:
            equal = {name for name, stored in self._stored() if torch.equal(stored.to(weights[name]), weights[name])}
        except ValueError:
            return False
        return equal == set(weights)

    def _save_snapshot(self, weights: Mapping[str, Tensor], cache_dir: Path) -> None:
        file = cache_dir / "initial_weights" / f"{digest_tensors(weights.items())}.safetensors"
        file.parent.mkdir(parents=True, exist_ok=True)
        self._files = [file]
        with FileLock(file.with_suffix(".lock")):
            if not self._is_stored(weights):
                with atomic_path(file) as scratch:
                    tensors = {name: weight.detach().contiguous() for name, weight in weights.items()}
                    save_file(tensors, scratch, metadata={"hf_optim_version": str(_SNAPSHOT_VERSION)})

    @staticmethod
    def _lost(cause: str) -> ValueError:
        return ValueError(
            f"The initial policy is needed as the reference for new rows, but {cause}. Build a new trainer with the "
            "initial model as `ref_model`."
        )


class GivenReference:
    """The user's `ref_model`. It visits the device to score, and stays there only to score batch by batch."""

    def __init__(self, source: Source, device: torch.device, precise: bool, shard: bool) -> None:
        self._source = source
        self.is_sharded = source.will_be_sharded(shard)
        self._device = device
        self._precise = precise
        self._resident = ExitStack()
        self.fingerprint, self.code = source.fingerprint, source.code

    def open(self) -> AbstractContextManager[Engine]:
        return self._source.open(self._device, self._precise, self.is_sharded)

    @cached_property
    def _engine(self) -> Engine:
        return self._resident.enter_context(self.open())

    def live_scores(self, examples: list[Encoded]) -> Tensor:
        return self._engine(self._engine.packer(examples)).logps

    @property
    def live_weights(self) -> dict[str, Tensor]:
        return {name: local(weight.detach()) for name, weight in self._engine.weights.items()}


@dataclass
class ReferenceScorer:
    """Scores a table once. A stream is scored batch by batch, as are all rows under `sync_ref_model`."""

    reference: InitialPolicy | GivenReference
    args: DPOConfig
    accelerator: Accelerator
    cache_dir: Path
    dtype: torch.dtype

    def add_to_rows(self, rows: Rows, name: str) -> Rows:
        args, reference = self.args, self.reference
        if not isinstance(rows, Dataset) or args.sync_ref_model:
            return rows
        tokens = rows.select_columns([c for c in ("prompt_ids", "completion_ids", "keep_last") if c in rows.features])
        total = sum(len(examples_of(row)) for row in tokens) if "keep_last" in rows.features else len(rows)
        with self.accelerator.autocast():
            key = digest([reference.fingerprint, digest_arithmetic(args.device), self.dtype, *reference.code])
            score = ScoringPass(
                key, reference.open, self.cache_dir, args.device, args.precompute_ref_batch_size, reference.is_sharded
            )
            examples = (example for row in tokens for example in self._examples(row))
            logps, _ = score(examples, total * (1 if args.ld_alpha is None else 2), f"the reference on {name}")
        sizes = [len(grades) for grades in rows["grades"]] if args.ld_alpha is None else 4
        return with_column(rows, REFERENCE_COLUMN, [part.tolist() for part in logps.split(sizes)])

    def add_to_batch(self, inputs: dict[str, Any]) -> dict[str, Any]:
        if inputs.get(REFERENCE_COLUMN) is not None:
            return inputs
        with torch.no_grad(), self.accelerator.autocast():
            logps = self.reference.live_scores([e for row in inputs["host"].rows for e in self._examples(row)])
        present = inputs["present"] if self.args.ld_alpha is None else inputs["present"].repeat(1, 2)
        return {**inputs, REFERENCE_COLUMN: by_row(logps, present)}

    def _examples(self, row: Row) -> list[Encoded]:
        """With `ld_alpha`, both answers follow again, cut to the shorter one's length. Packing shares their tokens."""
        examples = examples_of(row)
        if self.args.ld_alpha is None:
            return examples
        shared = min(len(ids) for example in examples for ids in example.completion_ids)
        return examples + [Encoded(prompt, [ids[:shared] for ids in answers]) for prompt, answers in examples]


def _checkpoint_files(model: nn.Module, output_dir: Path) -> list[Path]:
    """The files that the model was loaded from, unless this run may overwrite them."""
    config = base_model(model).config
    if not config.name_or_path:
        return []
    options = {"local_files_only": True, "revision": getattr(config, "_commit_hash", None)}
    try:
        checkpoint = Checkpoint(config.name_or_path, options)
    except ValueError:
        return []
    if checkpoint.folder.resolve().is_relative_to(output_dir.resolve()):
        return []
    return [file.resolve() for file in checkpoint.weight_files() if file.suffix == ".safetensors"]


@contextmanager
def _swapped(model: nn.Module, weights: Iterator[tuple[str, Tensor]], park: bool = False) -> Iterator[None]:
    """Give parameters other values for a while. With `park`, their own values leave the device meanwhile."""
    own: list[tuple[nn.Parameter, Tensor, torch.device]] = []
    reshard(model)
    try:
        for name, value in weights:
            parameter = model.get_parameter(name)
            part = local(parameter.detach())
            own.append(
                (parameter, part.to("cpu" if park else part.device, copy=isinstance(parameter, DTensor)), part.device)
            )
            _assign(parameter, value.to(part))
        yield
    finally:
        reshard(model)
        for parameter, data, device in own:
            _assign(parameter, data.to(device))


def _assign(parameter: nn.Parameter, value: Tensor) -> None:
    if isinstance(parameter, DTensor):  # FSDP2 gathers from this very memory
        local(parameter).detach().copy_(value)
    else:
        parameter.data = value
