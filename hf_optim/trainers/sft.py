"""TRL's `SFTTrainer` with an optimizer by name, a run record and a card, for the pretrain and sft recipes."""

from dataclasses import dataclass
from typing import Any

from torch import nn
from trl import SFTConfig

from hf_optim.trainers.arguments import OptimizerArguments
from hf_optim.trainers.base import RunMixin
from hf_optim.trainers.fit.plan import check_supervised_run
from hf_optim.trainers.long_rows import LongRowsSFTTrainer
from hf_optim.utils.options import option


@dataclass
class SupervisedConfig(OptimizerArguments, SFTConfig):
    """`trl.SFTConfig` with `optimizer`, `optimizer_kwargs` and `check_fit`, which keeps long rows whole.

    A row over `max_length` loses its end. If its prompt alone fills the limit, the prompt loses its middle, which
    leaves up to half for the answer. Without `max_length`, packing makes rows of 1,024 tokens, or of the longest row's
    length.
    """

    max_length: int | None = option(None, "Cut longer rows to this many tokens. By default the model's context.")
    check_fit: bool = option(True, "Estimate the memory and the disk first, and stop a run that cannot fit.")
    _merges_adapter = False  # a recipe sets it, so that the estimate counts a whole model as the export


@dataclass
class PretrainingConfig(SupervisedConfig):
    """`SupervisedConfig` for pretraining: the texts are joined, and cut into full rows."""

    max_length: int = option(1024, "The tokens in a row, and the model's context.")
    packing: bool = option(True, "Join the texts, and cut them into rows of `max_length`.")
    packing_strategy: str = option("wrapped", "As in TRL.")
    learning_rate: float = option(1e-3, "The peak learning rate.")

    def _check(self) -> None:
        super()._check()
        if self.max_length is None or self.max_length < 2:
            raise ValueError(f"`max_length` is the model's context, and must be at least 2; got {self.max_length}.")


class SupervisedTrainer(RunMixin, LongRowsSFTTrainer):
    """`trl.SFTTrainer` with our optimizers, the guard of the output folder, and a run record and a card.

    It drops no row that is too long. The other arguments are `trl.SFTTrainer`'s.
    """

    _method = "sft"
    _stops_at_non_finite_loss = True

    def __init__(self, model: str | nn.Module, args: SupervisedConfig, **kwargs: Any) -> None:
        args._check()
        # TRL tokenises the rows once the model is loaded, so the check runs before that, and again with their lengths.
        adapter = {name: kwargs.get(name) for name in ("peft_config", "quantization_config")}
        check_supervised_run(args, model, None, **adapter)
        super().__init__(model, args=args, optimizer_cls_and_kwargs=args._optimizer_cls_and_kwargs(), **kwargs)
        check_supervised_run(args, model if isinstance(model, str) else self.model, self.train_dataset, **adapter)

    def _method_details(self) -> dict[str, Any]:
        return self._length_details()


class PretrainingTrainer(SupervisedTrainer):
    """`SupervisedTrainer` for a new Llama, whose card gives the architecture."""

    _method = "pretrain"

    def _method_details(self) -> dict[str, Any]:
        names = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "vocab_size")
        sizes = {name: getattr(self.model.config, name) for name in names}
        return {"parameters": self.model.num_parameters(), **sizes, **self._length_details()}
