"""If one of these fails after an upgrade, `hf_optim/trainers/_upstream.py` must follow the change."""

import inspect

import pytest
from transformers import Trainer
from trl import DPOTrainer


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (DPOTrainer.__init__, "self._prepare_dataset("),
        (DPOTrainer.__init__, "self.ref_model = ref_model"),
        (DPOTrainer.__init__, "self._tag_names"),
        (DPOTrainer.__init__, "add_fused_lm_head("),
        (DPOTrainer.__init__, "self.aux_loss_enabled"),
        (DPOTrainer._set_signature_columns_if_needed, "if self._signature_columns is None"),
        (Trainer.training_step, "self._prepare_inputs("),
        (Trainer.get_test_dataloader, "self._get_eval_sampler"),
        (Trainer.save_model, "_internal_call"),
    ],
    ids=lambda value: value if isinstance(value, str) else value.__qualname__,
)
def test_the_private_names_that_we_use_are_still_there(function, name):
    found = name in inspect.getsource(function)
    assert found, f"{function.__qualname__} no longer contains {name!r}"
