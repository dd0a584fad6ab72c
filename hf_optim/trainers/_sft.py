"""TRL's `SFTTrainer` with an optimizer by name, a run record and a card, for the pretrain and sft recipes."""

from collections.abc import Sized
from dataclasses import dataclass
from typing import Any

from torch import nn
from trl import SFTConfig, SFTTrainer

from hf_optim._fields import option
from hf_optim.trainers._arguments import OptimizerArguments
from hf_optim.trainers._divergence import StopsAtNonFiniteLoss
from hf_optim.trainers._recording import Recording
from hf_optim.trainers._upstream import RebuildsDamagedCaches
from hf_optim.trainers.fit.plan import check_supervised_run


@dataclass
class NamedOptimizerSFTConfig(OptimizerArguments, SFTConfig):
    """`trl.SFTConfig` with `optimizer`, `optimizer_kwargs` and `check_fit`."""

    check_fit: bool = option(True, "Estimate the memory and the disk first, and stop a run that cannot fit.")
    _merges_adapter = False  # a recipe sets it, so that the estimate counts a whole model as the export


@dataclass
class PretrainingConfig(NamedOptimizerSFTConfig):
    """The same, with the text cut into full rows."""

    packing: bool = option(True, "Join the texts, and cut them into rows of `max_length`.")
    packing_strategy: str = option("wrapped", "As in TRL.")
    learning_rate: float = option(1e-3, "The peak learning rate.")

    def _check(self) -> None:
        super()._check()
        if self.max_length is None or self.max_length < 2:
            raise ValueError(f"`max_length` is the model's context, and must be at least 2; got {self.max_length}.")


class RecordedSFTTrainer(Recording, StopsAtNonFiniteLoss, RebuildsDamagedCaches, SFTTrainer):
    _method = "sft"

    def __init__(self, model: str | nn.Module, args: NamedOptimizerSFTConfig, **kwargs: Any) -> None:
        args._check()
        # TRL tokenises the rows once the model is loaded, so the check runs before that, and again with their lengths.
        adapter = {name: kwargs.get(name) for name in ("peft_config", "quantization_config")}
        check_supervised_run(args, model, None, **adapter)
        super().__init__(model, args=args, optimizer_cls_and_kwargs=args._optimizer_cls_and_kwargs(), **kwargs)
        if isinstance(self.train_dataset, Sized) and len(self.train_dataset) == 0:
            raise ValueError(f"No row has a token to learn within `max_length={args.max_length}`. Raise it.")
        check_supervised_run(args, model if isinstance(model, str) else self.model, self.train_dataset, **adapter)


class PretrainingTrainer(RecordedSFTTrainer):
    _method = "pretrain"

    def _method_details(self) -> dict[str, Any]:
        names = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "vocab_size")
        return {"parameters": self.model.num_parameters(), **{name: getattr(self.model.config, name) for name in names}}
