"""`hf-optim tune`: search for a recipe's best settings, or for the best of several recipes."""

import argparse
from pathlib import Path

from hf_optim._extras import require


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
    parser.add_argument(
        "--overwrite_output_dir", "--overwrite-output-dir", action="store_true", help="replace another study there"
    )
    name = argv[0] if argv and not argv[0].startswith("-") else None
    given, flags = parser.parse_known_args(argv[name is not None :])
    if name is not None and given.space is None:
        raise ValueError(f"Say what to tune in {name} with `--space FILE.yaml`.")
    for package in ("optuna", "scipy", "matplotlib"):
        require(package, extra="tuning", purpose="Tuning")
    # Only now, as it takes seconds.
    from hf_optim._cli.tune.plan import carry_out

    carry_out(given.space, name, given.config, given.output_dir, flags, given.overwrite_output_dir)
