"""ConstrainedTrainer and the iDB-PD solver beside their peers.

python benchmarks/sip.py kl [--picture docs/images/sip.png]    # `kl_limit`, a fixed KL penalty and replay
python benchmarks/sip.py loss                                  # a limit on the loss, and replay
python benchmarks/sip.py yeast yeast.csv.gz                    # the solver, weighted sums and Cooper

`loss` trains LoRA on SST-2 for 12 steps of 4 rows, at an untuned rate. It retains 8 short reviews with other requests,
and the model's own answers, within 2% of their initial loss. They were chosen to resemble the new task: on Wikipedia
text, plain fine-tuning did not break that limit (one seed).

In `yeast`, labels 1 to 7 are the objective and 8 to 14 the constraint. The limit is what the constraint's task reaches
alone in 200 steps. Each method takes 300 full-batch steps, and is judged at its last iterate. Its setting is the best
on a fourth seed, among those that end within 1% of the limit. Cooper gets the same exact robust loss, where the paper
gives it a growing list of constraints.
"""

import argparse
from pathlib import Path

import _sip_forgetting
import _sip_language
from _data import DATA_HELP

_SEEDS = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    tasks = parser.add_subparsers(dest="task", required=True)
    kl, loss, yeast = map(tasks.add_parser, ("kl", "loss", "yeast"))
    for task in (kl, loss, yeast):
        task.add_argument("--output", type=Path, default=Path("runs/benchmarks"))
    for task in (kl, loss):
        task.add_argument("--data", type=Path, help=DATA_HELP)
    kl.add_argument("--picture", type=Path)
    yeast.add_argument(
        "file",
        type=Path,
        help="OpenML's data set 40597 as CSV, with a header, 103 features and then 14 labels as 0 or 1",
    )
    args = parser.parse_args()
    if args.task == "kl":
        runs = _sip_forgetting.compare(args.data, args.output, _SEEDS)
        if args.picture:
            _sip_forgetting.draw(runs, args.picture)
    elif args.task == "loss":
        _sip_language.compare(args.data, args.output, _SEEDS)
    else:
        import _sip_yeast  # the only one that needs Cooper

        _sip_yeast.compare(args.file, args.output)


if __name__ == "__main__":
    main()
