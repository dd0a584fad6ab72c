"""`hf-optim tune`: search for a recipe's best settings, or for the best of several recipes."""

import argparse
from pathlib import Path

from hf_optim.cli.workers import is_worker, run_workers
from hf_optim.utils.imports import require


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "hf-optim tune",
        usage="%(prog)s [RECIPE] [--space FILE.yaml] [--output_dir DIR] [--config FILE.yaml] [--flag ...]",
        description="Search with freeze-thaw, or with MaxUCB if the file has `arms`. Run again, it resumes.",
        epilog="RECIPE is a recipe's name or file, and overrides the study file's. Other flags go to the recipe.",
        allow_abbrev=False,
    )
    parser.add_argument("--space", type=Path, help="the study's file; by default a small demo")
    parser.add_argument("--output_dir", "--output-dir", type=Path, help="the study's folder; by default runs/tune")
    parser.add_argument("--config", help="the recipe's YAML file")
    parser.add_argument("--workers", type=int, default=1, help="trials to run at once, each on a GPU of its own")
    parser.add_argument("--storage", metavar="URL", help="a database for the study; by default a file in its folder")
    parser.add_argument(
        "--overwrite_output_dir", "--overwrite-output-dir", action="store_true", help="replace another study there"
    )
    name = argv[0] if argv and not argv[0].startswith("-") else None
    given, flags = parser.parse_known_args(argv[name is not None :])
    if name is not None and given.space is None:
        raise ValueError(f"Say what to tune in {name} with `--space FILE.yaml`.")
    if given.workers < 1:
        raise ValueError(f"`--workers` must be at least 1, got {given.workers}.")
    if given.workers > 1 and not is_worker():
        run_workers(["tune", *argv], given.workers)
        return
    for package in ("optuna", "scipy", "matplotlib"):
        require(package, extra="tuning", purpose="Tuning")
    # Only now, since importing Transformers takes seconds that the workers would have to wait for.
    from hf_optim.cli.study_file import run_study

    run_study(name, given, flags)
