"""A trainer's `output_dir`: whose it is, which checkpoint to go on from, and how a model replaces an earlier one.

A trainer claims nothing until it trains or saves, as it may only evaluate. The records in a folder tell whose it is.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME

from hf_optim.reporting.plot import PICTURE_NAME
from hf_optim.reporting.record import RECORD_NAME, RunRecord
from hf_optim.scoring.fingerprint import digest_files
from hf_optim.trainers.checkpoints import WEIGHT_FILES, checkpoints_in, damage_of, damaged_weights
from hf_optim.trainers.identity import Run, settings_changed
from hf_optim.utils.files import LaterFormatError
from hf_optim.utils.folders import (
    MODEL_FILES,
    OWNER_NAME,
    Gather,
    OccupiedFolderError,
    check_inputs,
    existing,
    is_locked_here,
    locked,
    occupied,
    remove,
    together,
)
from hf_optim.utils.logging import get_logger
from hf_optim.utils.ranks import gather_over_ranks

logger = get_logger(__name__)

CARD_NAME = "README.md"
_STAGES = "_stages"
# Any of these shows that a model was saved, or that a save would replace a file of the user's.
_MODEL_MARKERS = (
    *WEIGHT_FILES,
    "config.json",
    "adapter_config.json",
    CARD_NAME,
    RECORD_NAME,
    "generation_config.json",
    TRAINER_STATE_NAME,
    PICTURE_NAME,
)
_TOKENIZER_MARKERS = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
_EXPORTED_FILES = (*MODEL_FILES, PICTURE_NAME, "difficulty.png", "mat_agent.json")
_UNKNOWN = "files that no run of ours wrote"
_RESUME_HINT = " (`resume_from_checkpoint` goes on from its checkpoints)"


class RunFolder:
    """With several processes, all make each call, unless its docstring says otherwise."""

    def __init__(self, args: TrainingArguments) -> None:
        self._args = args
        self._keys: list[dict[str, Any]] = []  # of this trainer's runs, whose files it may replace
        self._saved: set[Path] = set()
        self._trained_in: Path | None = None
        self._stale: list[Path] = []  # checkpoints of the run that is being overwritten
        self._resumed: Path | None = None

    @property
    def path(self) -> Path:
        return Path(self._args.output_dir)

    def last_checkpoint(self, identify: Callable[[], Run]) -> Path | None:
        """The latest complete checkpoint of this very run. `identify` reads the data, so a new folder skips it."""
        checkpoints = checkpoints_in(self.path)
        if not checkpoints:
            return None
        run = identify()
        for checkpoint in checkpoints:
            if self._obstacle(checkpoint, run, resuming=False) is None and _is_complete(checkpoint):
                return checkpoint
        return None

    def checkpoint_to_resume(self, resume: Any, run: Run) -> Path:
        """What `resume_from_checkpoint` asks for or, if that is damaged, the last whole checkpoint before it."""
        if resume is True:
            candidates = checkpoints_in(self.path)
        else:
            named = Path(resume)
            if not all(gather_over_ranks(named.is_dir())):
                raise ValueError(f"`resume_from_checkpoint` names {named}, which is no folder. Check the path.")
            siblings = checkpoints_in(named.parent)
            candidates = siblings[siblings.index(named) :] if named in siblings else [named]
        refusal = None
        for checkpoint in filter(_is_complete, candidates):
            is_named = resume is not True and checkpoint == candidates[0]
            obstacle = self._obstacle(checkpoint, run, resuming=True, is_named=is_named)
            if obstacle is None:
                self._warn_of_unknown_rows(checkpoint, run)
                return checkpoint
            refusal = refusal or (
                f"{checkpoint} {obstacle}. To resume, restore that. Otherwise start a new run, in another `output_dir` "
                "or with `overwrite_output_dir`, perhaps from the checkpoint's weights."
            )
            if is_named:
                break
        lacking = f"There is no complete checkpoint in {self.path if resume is True else resume}"
        raise ValueError(refusal or f"{lacking}. Leave out `resume_from_checkpoint`.")

    def is_finished(self, identify: Callable[[], Run], as_adapter: bool) -> bool:
        """Whether the folder holds this run's final model, whole and in the form that is asked for."""
        args, record, is_done = self._args, _record_in(self.path), False
        if args.overwrite_output_dir or not any(gather_over_ranks(record is not None)):
            return False
        run = identify()
        if record is not None and run.difference(record) is None:
            with suppress(OSError, ValueError, KeyError):
                state = json.loads((self.path / TRAINER_STATE_NAME).read_text(encoding="utf-8"))
                is_done = (
                    state["global_step"] >= state["max_steps"]
                    and record.steps in (state["global_step"], state.get("best_global_step"))
                    and record.args.get("export_dtype") == args.export_dtype
                    and _holds_adapter(self.path) == as_adapter
                    and (self.path / CARD_NAME).exists()
                    and damaged_weights(self.path) is None
                )
        return all(gather_over_ranks(is_done or not args.should_save))

    @contextmanager
    def training(
        self, folder: Path, run: Run, checkpoint: Path | None, inputs: Sequence[str], tokenizer: Any
    ) -> Iterator[None]:
        """Refuse a folder that holds another run, and keep other processes out of it."""
        self._resumed, is_nested = checkpoint, _is_nested(folder)
        self._trained_in = None

        def examine() -> list[Path]:
            self._check_inputs(folder, inputs)
            records = {path: _record_in(path) for path in existing(folder, ["checkpoint-*"])}
            verdicts = {path: self._foreign(path, record, run) for path, record in records.items()}
            others = {path: what for path, what in verdicts.items() if what}
            if not self._args.overwrite_output_dir:
                self._check_export(folder, run, tokenizer)
                if others and not self._resumes_in(folder):
                    raise occupied(folder, next(iter(others.values())), list(others))
                if not is_nested:
                    _check_for_other_commands(folder)
                others = {}
            # This trainer's earlier runs give way too, or their later steps would pass for this run's.
            earlier = [p for p, r in records.items() if r and r.run_key in self._keys and self._differs(r, run)]
            return [*others, *earlier]

        with locked(folder, examine, is_writer=self._args.should_save, gather=gather_over_ranks) as stale:
            self._stale = stale or []
            self._keys.append(run.key)
            self._trained_in = folder.resolve()
            yield

    def clear_checkpoints(self) -> None:
        """Those of an overwritten run stay until this one has something to save."""
        while self._stale:
            checkpoint = self._stale.pop()
            (checkpoint / TRAINER_STATE_NAME).unlink(missing_ok=True)  # first, so that half of one is never used
            remove(checkpoint)

    @contextmanager
    def exporting(
        self, folder: Path, run: Run, inputs: Sequence[str], tokenizer: Any, steps: float, gather: Gather
    ) -> Iterator[None]:
        """Like `training`, for a folder that a model is saved to. One rank may call it alone, with `gather=alone`.

        Args:
            steps: How far the run has come, or infinity if it has ended.
        """

        def examine() -> None:
            self._check_inputs(folder, inputs)
            if self._args.overwrite_output_dir:
                return
            self._check_export(folder, run, tokenizer)
            record = _record_in(folder)
            if record is not None and record.steps > steps and folder.resolve() not in self._saved:
                what = f"this run's model of step {record.steps}, and the trainer is at step {steps}"
                raise occupied(folder, what, existing(folder, _MODEL_MARKERS))

        with locked(folder, examine, is_writer=self._args.process_index == 0, gather=gather):
            yield

    def make_room(self, folder: Path, scratch: Path, run: Run, record: RunRecord) -> bool:
        """On a rank that writes: delete what the files in `scratch` would be mixed with. Returns if a card is due."""
        earlier = _record_in(folder)
        is_own = earlier is not None and not self._foreign(folder, earlier, run)
        is_same_model = is_own and _holds_adapter(folder) == _holds_adapter(scratch)
        is_due = self._clear_card(folder, earlier if is_same_model else None, record, is_own)
        self._keys.append(run.key)
        if is_own:
            stale = existing(folder, [*WEIGHT_FILES, "adapter_config.json", PICTURE_NAME])
            if _holds_adapter(scratch):
                stale += existing(folder, ["config.json", "generation_config.json"])
        else:
            # Without the option, what lies here is the script's own, such as a tokenizer.
            is_overwritten = self._args.overwrite_output_dir and existing(folder, _MODEL_MARKERS)
            stale = existing(folder, _EXPORTED_FILES if is_overwritten else [*WEIGHT_FILES, "adapter_config.json"])
            # A merged model's adapter has just been saved, with a record of its own.
            stale = [path for path in stale if not (inner := _record_in(path)) or inner.run_key not in self._keys]
            stale += existing(folder, [OWNER_NAME])
        for path in stale:
            if not (scratch / path.name).is_file():
                remove(path)
        self._saved.add(folder.resolve())
        if folder.resolve() == self.path.resolve():
            self.clear_checkpoints()
        return is_due

    def write_card(self, run: Run | None, record: RunRecord, write: Callable[[], None]) -> None:
        """On the first rank: a card and a record without a save. They must not come to describe another model."""
        earlier, found = _record_in(self.path), existing(self.path, _MODEL_MARKERS)
        if found and (run is None or earlier is None or self._foreign(self.path, earlier, run)):
            if not self._args.overwrite_output_dir:
                raise occupied(self.path, "a model or a card that this trainer has not saved", found)
            if existing(self.path, WEIGHT_FILES):
                raise OccupiedFolderError(f"{self.path} still holds the earlier model. Call `save_model()` first.")
            earlier = None
        is_due = self._clear_card(self.path, earlier, record, is_own=earlier is not None)
        record.save(self.path)
        if is_due:
            write()
            sign_card(self.path, record)

    def _clear_card(self, folder: Path, same: RunRecord | None, record: RunRecord, is_own: bool) -> bool:
        """An edited card stays while it describes the same weights, and is otherwise kept under another name."""
        card, earlier = folder / CARD_NAME, _record_in(folder)
        if not card.exists():
            return True
        content = digest_files([card])
        is_edited = earlier is None or earlier.details.get("card_digest") != content
        has_weights = bool(existing(folder, WEIGHT_FILES))
        if is_edited and has_weights and same and (same.steps, same.dtype) == (record.steps, record.dtype):
            logger.warning("%s may have been edited, so it stays as it is. Delete it to get a new card.", card)
            return False
        if is_edited and (is_own or not self._args.overwrite_output_dir):
            kept = card.replace(folder / f"_README-{content[:8]}.md")
            logger.warning("%s is replaced. As it may have been edited, it is kept as %s.", card, kept)
        card.unlink(missing_ok=True)  # the card comes last, and so marks a save as whole
        return True

    def _resumes_in(self, folder: Path) -> bool:
        return self._resumed is not None and self._resumed.parent.resolve() == folder.resolve()

    def _check_inputs(self, folder: Path, inputs: Sequence[str]) -> None:
        # A model may come from an earlier stage, or from the checkpoint that is resumed.
        spared = [path.resolve() for path in (folder / _STAGES, self._resumed) if path is not None]
        others = [name for name in inputs if not any(map(Path(name).resolve().is_relative_to, spared))]
        check_inputs(folder, others, [*_EXPORTED_FILES, "checkpoint-*"])

    def _check_export(self, folder: Path, run: Run, tokenizer: Any) -> None:
        record, found = _record_in(folder), existing(folder, _MODEL_MARKERS)
        if record is not None:
            what = self._foreign(folder, record, run)
        elif found:  # until a run ends, TRL leaves a card there, and Transformers the weights that it pushes
            has_no_model = {file.name for file in found} <= {CARD_NAME, TRAINER_STATE_NAME}
            is_midway = (self._args.push_to_hub or has_no_model) and self._resumes_in(folder)
            # What has come since `train` checked the folder is the script's own doing, unless another Trainer saved it.
            is_scripts = self._trained_in == folder.resolve() and not (folder / "training_args.bin").exists()
            what = None if is_midway or is_scripts else _UNKNOWN
        else:
            found = existing(folder, _TOKENIZER_MARKERS)
            what = "another tokenizer" if found and not _is_saved_in(folder, tokenizer) else None
        if what:
            raise occupied(folder, what, found)

    def _foreign(self, path: Path, record: RunRecord | None, run: Run) -> str | None:
        """Describes a checkpoint or a saved model that is not this run's, for an error. None if it is this run's."""
        if record is None:
            is_unfinished = not (path / TRAINER_STATE_NAME).exists() or (path / RECORD_NAME).exists()
            resumes_its_run = self._resumed is not None and _record_in(self._resumed) is None
            return None if is_unfinished or resumes_its_run else _UNKNOWN
        difference = None if record.run_key in self._keys else self._differs(record, run)
        if not difference:
            return None
        hint = _RESUME_HINT if run.difference(record, resuming=True) is None else ""
        return f"a run that {difference}{hint}"

    def _differs(self, record: RunRecord, run: Run) -> str | None:
        return run.difference(record, resuming=self._resumed is not None)

    def _obstacle(self, checkpoint: Path, run: Run, resuming: bool, is_named: bool = False) -> str | None:
        """Why the checkpoint cannot be resumed. The first rank decides, as each may hold only a part of the rows."""
        record, obstacle = _record_in(checkpoint), None
        if record is None and not is_named:
            obstacle = "has no record to compare with, so it is used only if it is named"
        elif record is not None and self._args.process_index == 0:
            obstacle = run.difference(record, resuming)
            if obstacle is None and record.args.get("save_only_model"):
                obstacle = "holds no optimizer state, because of `save_only_model`"
        return gather_over_ranks(obstacle)[0]

    def _warn_of_unknown_rows(self, checkpoint: Path, run: Run) -> None:
        record = _record_in(checkpoint)
        if record is None or not run.knows_rows_of(record):
            logger.warning("Not all rows of %s can be compared with this run's. They must be the same.", checkpoint)


def sign_card(folder: Path, record: RunRecord) -> None:
    """Note the card as it was written, so that a later save can tell whether it was edited."""
    replace(record, details=record.details | {"card_digest": digest_files([folder / CARD_NAME])}).save(folder)


@contextmanager
def reserved(args: TrainingArguments, method: str, dataset: str | None, inputs: Sequence[str | None]) -> Iterator[None]:
    """For a recipe: hold the folder from start to end, and refuse what can be told before anything is loaded."""
    folder = Path(args.output_dir)
    resumes = str(args.resume_from_checkpoint).lower() not in ("none", "false")

    def examine() -> None:
        read = [name for name in inputs if name and not (resumes and Path(name).name.startswith("checkpoint-"))]
        check_inputs(folder, read, [*_EXPORTED_FILES, "checkpoint-*"])
        if not resumes:
            _refuse_early(args, method, dataset, may_resume=False)

    with locked(folder, examine, is_writer=args.should_save, gather=gather_over_ranks):
        yield


def check_before_scoring(args: TrainingArguments, method: str) -> None:
    """For a constructor that works for hours: refuse a folder that `train` would refuse, whether it resumes or not."""
    is_nested = _is_nested(Path(args.output_dir))
    with together(gather_over_ranks):
        if args.should_save and not is_nested:
            _refuse_early(args, method, None, may_resume=True)


def _is_nested(folder: Path) -> bool:
    """Whether a recipe or a pipeline holds the folder, and so has judged it. Only the first rank has the lock."""
    return gather_over_ranks(is_locked_here(folder))[0]


def _refuse_early(args: TrainingArguments, method: str, dataset: str | None, may_resume: bool) -> None:
    """Refuse the folder by what is known before a trainer is built: the method, the data's name and the settings."""
    if args.overwrite_output_dir:
        return
    folder = Path(args.output_dir)
    _check_for_other_commands(folder)
    record, found, checkpoints = (
        _record_in(folder),
        existing(folder, _MODEL_MARKERS),
        existing(folder, ["checkpoint-*"]),
    )
    if found and record is None and not checkpoints:
        raise occupied(folder, _UNKNOWN, found)
    records = [record] if record else list(filter(None, map(_record_in, checkpoints)))
    differences = [_early_difference(record, args, method, dataset, may_resume) for record in records]
    if differences and all(differences):
        raise occupied(folder, f"a run that {differences[0]}", found + checkpoints)


def _check_for_other_commands(folder: Path) -> None:
    found = existing(folder, [_STAGES, "study.json"])
    if found and not existing(folder, [*_MODEL_MARKERS, "checkpoint-*"]):
        raise occupied(folder, "the work of another command", found)


def _early_difference(
    record: RunRecord, args: TrainingArguments, method: str, dataset: str | None, may_resume: bool
) -> str | None:
    if record.method != method:
        return f"was trained by `{record.method}`"
    if record.dataset and dataset and Path(record.dataset).name != Path(dataset).name and "://" not in dataset:
        return f"was trained on other data, {record.dataset}"
    # Only numbers are compared, as trainers settle other settings while they are built.
    numbers = [
        name for name, then in record.args.items() if {type(then), type(getattr(args, name, ""))} <= {int, float}
    ]
    names = [name for name in settings_changed(record, args, may_resume) if name in numbers]
    if not names:
        return None
    hint = "" if set(names) & set(settings_changed(record, args, resuming=True)) else _RESUME_HINT
    return f"differs in {', '.join(f'`{name}`' for name in names)}{hint}"


def _is_complete(checkpoint: Path) -> bool:
    damage = next(filter(None, gather_over_ranks(damage_of(checkpoint))), None)
    if damage is not None:
        logger.warning("%s is passed over: %s.", checkpoint, damage)
    return damage is None


def _record_in(folder: Path) -> RunRecord | None:
    """None also if it is damaged."""
    try:
        return RunRecord.load(folder)
    except LaterFormatError:
        raise
    except ValueError:
        return None


def _holds_adapter(folder: Path) -> bool:
    return (folder / "adapter_config.json").exists()


def _is_saved_in(folder: Path, tokenizer: Any) -> bool:
    """Scripts often save their tokenizer first. A trainer without one writes none, and so mixes nothing."""
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
    if not hasattr(tokenizer, "get_vocab"):
        return True
    template = folder / "chat_template.jinja"
    if template.exists() and template.read_text(encoding="utf-8") != tokenizer.chat_template:
        return False
    try:
        is_alone = not (folder / "tokenizer_config.json").exists() and not (folder / "tokenizer.json").exists()
        return is_alone or AutoTokenizer.from_pretrained(folder, trust_remote_code=False).vocab == tokenizer.get_vocab()
    except (OSError, ValueError, KeyError):
        return False
