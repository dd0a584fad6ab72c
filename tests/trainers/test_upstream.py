"""If one of these fails after an upgrade, the trainers' `_upstream` or `base` must follow."""

import inspect

import pytest
from transformers import Trainer
from transformers.integrations import deepspeed
from trl import DPOTrainer, SFTTrainer


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (DPOTrainer.__init__, "self._prepare_dataset("),
        (DPOTrainer.__init__, "self.ref_model = ref_model"),
        (DPOTrainer.__init__, "self._tag_names"),
        (DPOTrainer.__init__, "add_fused_lm_head("),
        (DPOTrainer.__init__, "self.aux_loss_enabled"),
        (DPOTrainer._set_signature_columns_if_needed, "if self._signature_columns is None"),
        (SFTTrainer._prepare_dataset, "self.completion_only_loss"),
        (Trainer.training_step, "self._prepare_inputs("),
        (Trainer.get_test_dataloader, "self._get_eval_sampler"),
        (Trainer.save_model, "_internal_call"),
        (Trainer.save_model, "self._save(output_dir)"),
        (Trainer.save_model, "self.is_fsdp_enabled"),
        (Trainer._maybe_log_save_evaluate, "self._save_checkpoint(model, trial)"),
        (Trainer._save_checkpoint, "self._get_output_dir("),
        (Trainer._save_checkpoint, "self._save_optimizer_and_scheduler(output_dir)"),
        (Trainer._save_checkpoint, "self._save_rng_state(output_dir)"),
        (Trainer.train, "self._load_from_checkpoint("),
        (Trainer._prepare_for_training, "self._load_optimizer_and_scheduler("),
        (Trainer._inner_training_loop, "self._run_epoch("),
        (Trainer.__init__, "self._move_model_to_device("),
        (Trainer._run_epoch, 'plugin_kwargs.get("sync_each_batch"'),
        (Trainer._run_epoch, "self._tr_loss += tr_loss_step"),
        (Trainer._finalize_training, "self._load_best_model()"),
        (deepspeed.unset_hf_deepspeed_config, "_hf_deepspeed_config_weak_ref"),
    ],
    ids=lambda value: value if isinstance(value, str) else value.__qualname__,
)
def test_the_private_names_that_we_use_are_still_there(function, name):
    found = name in inspect.getsource(function)
    assert found, f"{function.__qualname__} no longer contains {name!r}"


def test_sft_rows_are_still_prepared_from_the_arguments_that_we_pass():
    names = list(inspect.signature(SFTTrainer._prepare_dataset).parameters)
    assert names == ["self", "dataset", "processing_class", "args", "packing", "formatting_func", "dataset_name"]
