"""`hf-optim report`: draw runs from their logs."""

import json
from contextlib import suppress
from pathlib import Path

from hf_optim.reporting.card import add_picture
from hf_optim.reporting.plot import PICTURE_NAME, History, draw_runs, has_curves, is_our_picture
from hf_optim.reporting.record import is_ours, last_complete_checkpoint
from hf_optim.scripts.arguments import command_parser
from hf_optim.utils.folders import OccupiedFolderError, locked


def main(argv: list[str]) -> None:
    parser = command_parser("report")
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="an output_dir or checkpoint, ours or TRL's")
    parser.add_argument(
        "--output",
        type=Path,
        help=f"the picture; by default RUN/{PICTURE_NAME} for one run of ours, else ./{PICTURE_NAME}",
    )
    parser.add_argument(
        "--overwrite_output_dir",
        action="store_true",
        help="treat another library's run as ours, and replace any file of the picture's name",
    )
    options = parser.parse_args(argv)
    folders = options.runs
    names = [folder.resolve().name for folder in folders]
    names = names if len(set(names)) == len(names) else list(map(str, folders))
    runs = {name: _history(folder) for name, folder in zip(names, folders, strict=True)}
    overwrite = options.overwrite_output_dir
    home = folders[0] if len(folders) == 1 and (overwrite or _is_our_run(folders[0])) else None
    file = options.output or (home or Path()) / PICTURE_NAME
    if file.suffix.lower() not in (".png", ".svg", ".pdf", ".jpg"):
        raise ValueError(f"`--output {file}` must end in .png, .svg, .pdf or .jpg.")
    is_home = home is not None and file.resolve() == (home / PICTURE_NAME).resolve()
    is_in_a_card = file.name == PICTURE_NAME and is_ours(file.parent)
    if file.exists() and not (overwrite or is_home) and (is_in_a_card or not is_our_picture(file)):
        raise OccupiedFolderError(
            f"{file} holds another picture. Choose another `--output`, or set `--overwrite_output_dir` to replace it."
        )
    draw_runs(runs, file)
    print(f"Drew {file}")
    if is_home:
        # A run that is under way has the folder, and shows its own curves in the card when it saves.
        with suppress(OccupiedFolderError), locked(file.parent):
            if add_picture(file):
                print(f"It is shown in {file.parent / 'README.md'}")


def _is_our_run(folder: Path) -> bool:
    return is_ours(folder) or any(map(is_ours, folder.glob("checkpoint-*")))


def _history(folder: Path) -> History:
    """The newer of the run's own log and its last checkpoint's: a run that is under way has only checkpoints."""
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is not a folder. Give a run's `output_dir`.")
    files = [folder / "trainer_state.json"]
    with suppress(ValueError):
        files.append(last_complete_checkpoint(folder) / "trainer_state.json")
    found = [file for file in files if file.exists()]
    if not found:
        raise ValueError(f"{folder} holds no trainer_state.json, nor a checkpoint. Call `trainer.save_state()`.")
    file = max(found, key=lambda file: file.stat().st_mtime)
    try:
        history = json.loads(file.read_text(encoding="utf-8"))["log_history"]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{file} is not a Trainer's log ({error!r}). Give one of the run's checkpoints.") from error
    if not has_curves(history):
        raise ValueError(f"{file} has no logged step yet. Wait, or lower `logging_steps`.")
    return history
