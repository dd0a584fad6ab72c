"""Every use of a private name of TRL's or Transformers' trainers. `tests/trainers/test_upstream.py` watches them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from trl import DPOConfig, DPOTrainer

from hf_optim.scoring._architecture import base_model


class BareDPOTrainer(DPOTrainer):
    """`DPOTrainer` without its tokenisation, its reference model and its patch of the model's `forward`."""

    def __init__(self, model: Any, args: DPOConfig, *, tags: list[str], columns: list[str], **kwargs: Any) -> None:
        self._tag_names = tags
        own_forward = None if isinstance(model, str) else vars(base_model(model)).get("forward")
        # Given a reference, the parent neither loads one nor copies an adapter; `ref_model` then discards it.
        with _switched_off(args, "precompute_ref_log_probs", "padding_free"):
            super().__init__(model, nn.Identity(), args, **kwargs)
        self._signature_columns = columns
        # A deep copy of a patched model would run the original's weights.
        base = base_model(self.model)
        if own_forward is not None:
            base.forward = own_forward
        elif not hasattr(base, "_old_forward"):  # else the patch wraps a device map's hook, which must stay
            del base.forward

    @property
    def ref_model(self) -> None:
        """Always None: reference scores are computed before training."""
        return None

    @ref_model.setter
    def ref_model(self, model: Any) -> None:
        pass

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        return dataset

    def _get_eval_sampler(self, eval_dataset: Any) -> None:
        """In order, also under `group_by_length`, so that predictions line up with their rows."""

    def _on_device(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return self._prepare_inputs(inputs)


@contextmanager
def _switched_off(args: DPOConfig, *names: str) -> Iterator[None]:
    previous = {name: getattr(args, name) for name in names}
    vars(args).update(dict.fromkeys(names, False))
    try:
        yield
    finally:
        vars(args).update(previous)
