"""`sync_ref_model`: a reference that follows the policy, and its place in checkpoints."""

from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import TrainerCallback
from trl import DPOConfig

from hf_optim.scoring.engine import Engine
from hf_optim.trainers.preference.reference import GivenReference, InitialPolicy
from hf_optim.utils.files import check_version
from hf_optim.utils.shards import local

_SYNCED_VERSION = 1


class ReferenceSync(TrainerCallback):
    """TR-DPO (arXiv:2404.09656): every `ref_model_sync_steps`, the reference moves part of the way to the policy."""

    def __init__(self, reference: InitialPolicy | GivenReference, policy: Engine) -> None:
        self._reference, self._policy = reference, policy

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        weights = self._policy.weights
        if any(name not in weights or local(weights[name]).shape != own.shape for name, own in self._weights.items()):
            raise ValueError("`sync_ref_model` needs a `ref_model` of the policy's shapes and sharding. Remove it.")

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step % args.ref_model_sync_steps == 0:
            weights = self._policy.weights
            for name, own in self._weights.items():
                own.lerp_(local(weights[name].detach()).to(own), args.ref_model_mixup_alpha)

    def save(self, checkpoint: Path, args: DPOConfig) -> None:
        if args.should_save or self._reference.is_sharded:
            checkpoint.mkdir(parents=True, exist_ok=True)
            tensors = {name: weight.contiguous() for name, weight in self._weights.items()}
            save_file(tensors, self._file(checkpoint, args), metadata={"format_version": str(_SYNCED_VERSION)})

    def load(self, checkpoint: Path, args: DPOConfig) -> None:
        file = self._file(checkpoint, args)
        if not file.exists():
            raise ValueError(
                f"`sync_ref_model` cannot resume without {file}. Resume with the same processes and hosts as the run "
                "that saved it."
            )
        with safe_open(file, "pt") as stored:
            check_version(int(stored.metadata()["format_version"]), _SYNCED_VERSION, str(file))
            for name, own in self._weights.items():
                own.copy_(stored.get_tensor(name))

    @property
    def _weights(self) -> dict[str, Tensor]:
        return self._reference.live_weights

    def _file(self, checkpoint: Path, args: DPOConfig) -> Path:
        shard = f"_{args.process_index}_of_{args.world_size}" if self._reference.is_sharded else ""
        return checkpoint / f"reference{shard}.safetensors"
