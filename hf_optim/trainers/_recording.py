"""What a preference trainer leaves beside the weights: a record of the run, its curves, and a model card."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

from hf_optim._files import atomic_path
from hf_optim.reporting._card import write_card
from hf_optim.reporting._plot import PICTURE_NAME, draw_runs, has_curves
from hf_optim.reporting._record import RunRecord, last_complete_checkpoint
from hf_optim.scoring._architecture import base_model
from hf_optim.trainers._config import PreferenceConfig
from hf_optim.trainers._upstream import BareDPOTrainer


class RecordingTrainer(BareDPOTrainer):
    # The name of the method's card template, and its Hub tag.
    _method: ClassVar[str]

    def __init__(self, model: Any, args: PreferenceConfig, **kwargs: Any) -> None:
        self._results: dict[str, dict[str, float]] = {}
        self._dataset_name: str | None = None
        super().__init__(model, args, tags=["hf_optim", "trl", self._method], **kwargs)
        # Noted now, as a recipe may replace the model with its merged form.
        self._adapter = getattr(self.model, "active_peft_config", None)
        self._quantization = getattr(base_model(self.model).config, "quantization_config", None)

    def _method_details(self) -> dict[str, Any]:
        """What the record and the card say beyond the config."""
        return {}

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint is True:
            resume_from_checkpoint = last_complete_checkpoint(Path(self.args.output_dir))
        if resume_from_checkpoint:
            resume_from_checkpoint = os.fspath(resume_from_checkpoint)
            earlier = RunRecord.load(Path(resume_from_checkpoint))
            if earlier is not None and earlier.reference != self._reference.fingerprint:
                raise ValueError(
                    f"{resume_from_checkpoint} was trained against another reference than this trainer's. Build the "
                    f"trainer with the initial model ({earlier.model or 'built in memory'}) loaded as it was then, "
                    "not with the checkpoint: resuming loads the trained weights."
                )
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        folder = Path(output_dir or self.args.output_dir)
        if self.args.should_save:  # first, as the parent may push the folder
            self._record().save(folder)
            if output_dir is None or not _internal_call:  # not a checkpoint
                self._save_curves(folder)
        super().save_model(output_dir and os.fspath(output_dir), _internal_call)
        if self.args.should_save:  # last, as PEFT writes a card of its own
            write_card(folder, self._record(), repo_id=self.hub_model_id or self.args.hub_model_id)

    def create_model_card(
        self, model_name: str | None = None, dataset_name: str | None = None, tags: str | list[str] | None = None
    ) -> None:
        """Write `README.md` to `output_dir`. `dataset_name` is remembered for later cards."""
        self._dataset_name = dataset_name or self._dataset_name
        if self.is_world_process_zero():
            folder, record = Path(self.args.output_dir), self._record()
            record.save(folder)
            tags = [tags] if isinstance(tags, str) else tags
            write_card(folder, record, name=model_name, repo_id=self.hub_model_id or self.args.hub_model_id, tags=tags)

    def _save_curves(self, folder: Path) -> None:
        with atomic_path(folder / "trainer_state.json") as scratch:
            self.state.save_to_json(str(scratch))
        if find_spec("matplotlib") and has_curves(self.state.log_history):
            draw_runs({folder.resolve().name: self.state.log_history}, folder / PICTURE_NAME)
        else:
            (folder / PICTURE_NAME).unlink(missing_ok=True)  # an earlier run's

    def _record(self) -> RunRecord:
        args, base = self.args, base_model(self.model)
        adapter, quantization = self._adapter, self._quantization
        optimizer = getattr(self.optimizer, "optimizer", self.optimizer)
        return RunRecord(
            method=self._method,
            model=base.config.name_or_path,
            reference=self._reference.fingerprint,
            dataset=self._dataset_name,
            train_rows=getattr(self.train_dataset, "num_rows", None),
            steps=self.state.global_step,
            seed=args.seed,
            global_batch_size=args.train_batch_size * args.gradient_accumulation_steps * args.world_size,
            optimizer=None if optimizer is None else type(optimizer).__name__,
            dtype=str(base.dtype).removeprefix("torch."),
            args=args.to_dict(),
            adapter=adapter and adapter.to_dict(),
            quantization=quantization and quantization.to_dict(),
            details=self._method_details(),
            results=self._results,
        )
