"""InfiFPO's scoring step alone, with the scores saved as columns of the data."""

from functools import partial
from pathlib import Path
from typing import Any

from datasets import Dataset

from hf_optim.scoring.sources import Source, SourceModel
from hf_optim.trainers import InfiFPOConfig
from hf_optim.trainers.fit.plan import Plan
from hf_optim.trainers.preference.rows import Policy, encoded_rows, with_column
from hf_optim.trainers.preference.scores import grade_pair, standard_pairs
from hf_optim.trainers.sharding import asks_for
from hf_optim.trainers.source_scores import MEAN, SUM, SourceScorer, reference_stamp
from hf_optim.utils.cache import cache_root
from hf_optim.utils.files import atomic_path


def save_scored(
    pairs: dict[str, Dataset],
    sources: list[Source],
    pivot: str,
    args: InfiFPOConfig,
    folder: Path,
    with_pivot: bool = False,
) -> list[str]:
    """Write each split with its scores. Returns the sources' names."""
    splits = {name: standard_pairs(rows, name, args._sides) for name, rows in pairs.items()}
    encode = Policy(pivot, args, will_load=with_pivot).row_encoder(partial(grade_pair, sides=args._sides))
    where = cache_root(args.cache_dir), args.device, args.precompute_ref_batch_size, asks_for(args, "fsdp")
    scorer = SourceScorer(sources, encode, args._sides, {SUM, MEAN}, *where)
    encoded = {name: encode(rows, name, args.dataset_num_proc)[0] for name, rows in splits.items()}
    roster, spec = scorer.roster(encoded["train"]), SourceModel(pivot, model_init_kwargs=args.model_init_kwargs)
    reference = Source(spec, "pivot", args.trust_remote_code) if with_pivot else None
    if args.check_fit:
        plan = Plan(args)
        plan.score_rows(encoded["train"], sources, reference)
        plan.check()
    score = None if reference is None else reference.scoring_pass(*where)
    for name, rows in scorer(encoded, roster).items():
        columns = {row["row_index"]: scorer.to_columns(row, roster) for row in rows}
        if reference is not None and score is not None:
            logps, _ = score(encoded_rows(rows), len(rows), f"the pivot on {name}")
            for row, values in zip(columns.values(), logps.view(len(rows), -1).tolist(), strict=True):
                row.update({f"ref_{side}_logps": value for side, value in zip(args._sides, values, strict=True)})
            for row in rows:
                columns[row["row_index"]]["ref_stamp"] = reference_stamp(reference.fingerprint, row)
        if args.should_save:
            _save(splits[name], columns, folder / f"{name}.parquet")
    return list(roster)


def _save(rows: Dataset, columns: dict[int, dict[str, Any]], file: Path) -> None:
    """Rows that were too long to score are kept, with null scores."""
    for name in next(iter(columns.values())):
        rows = with_column(rows, name, [columns.get(index, {}).get(name) for index in range(len(rows))])
    with atomic_path(file) as scratch:
        rows.to_parquet(scratch)
