"""`hf-optim score`: InfiFPO's scoring step alone, with the scores saved as columns of the data."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
from datasets import Dataset
from trl import ModelConfig

from hf_optim._cache import cache_root
from hf_optim._cli.common.arguments import FusionArguments, parse_recipe
from hf_optim._cli.common.splits import load_splits
from hf_optim._fields import option
from hf_optim._files import atomic_path
from hf_optim.scoring._fingerprint import digest_rows
from hf_optim.scoring._ranks import gather_over_ranks
from hf_optim.scoring._sources import Source, SourceModel, resolve_sources
from hf_optim.trainers import InfiFPOConfig
from hf_optim.trainers._infifpo.source_scores import MEAN, SUM, SourceScorer, reference_stamp
from hf_optim.trainers._preference.pairs import grade_pair, standard_pairs
from hf_optim.trainers._preference.policy import Policy
from hf_optim.trainers._preference.rows import encoded_rows, with_column
from hf_optim.trainers._sharding import asks_for
from hf_optim.trainers.fit.plan import Plan
from hf_optim.utils.folders import OccupiedFolderError, claim, existing

_RESULTS = ("train.parquet", "test.parquet")


@dataclass
class ScoreArguments(FusionArguments):
    output_dataset: str = option("runs/scored", "The folder that gets train.parquet, and test.parquet.")
    score_reference: bool = option(False, "Also store the pivot's own scores, which speeds up training on a stream.")


def main(argv: list[str]) -> None:
    recipe, args, model = parse_recipe(
        argv, "infifpo", (ScoreArguments, InfiFPOConfig, ModelConfig), prog="hf-optim score"
    )
    recipe.refuse_streaming("`hf-optim score` reads all the data")
    sources = resolve_sources(recipe.sources(), args.trust_remote_code)
    if not sources:
        raise ValueError("There is nothing to score with. Set `source_models`.")
    loaded = zip(("train", "test"), load_splits(recipe, args.seed), strict=True)
    splits, folder = {name: rows for name, rows in loaded if rows is not None}, Path(recipe.output_dataset)
    splits = {name: standard_pairs(rows, name, args._sides) for name, rows in splits.items()}
    with _claimed(recipe, args, model.model_name_or_path, splits, sources):
        names = save_scored(splits, sources, model.model_name_or_path, args, folder, recipe.score_reference)
    if args.should_save:
        print(f"Saved the scores of {', '.join(names)} to {folder}. Train on them with `--dataset_name {folder}`.")
    args.distributed_state.destroy_process_group()


@contextmanager
def _claimed(
    recipe: ScoreArguments, args: InfiFPOConfig, pivot: str, splits: dict[str, Dataset], sources: list[Source]
) -> Iterator[None]:
    """Own `output_dataset`. The same command may write it again, as after an edit of a chat template."""
    folder, weights = Path(recipe.output_dataset), {source.name: source.fingerprint for source in sources}
    if others := {file.name for file in folder.glob("[!_.]*")} - set(_RESULTS):
        raise ValueError(
            f"{folder} holds {sorted(others)}, which would be read with the result. Choose another `output_dataset`."
        )
    identity = {
        "dataset_name": {name: digest_rows(rows) for name, rows in splits.items()},
        "source_models": weights,
        "model_name_or_path": pivot,
        "max_length": args.max_length,
        "loss_type": args._sides,
        "score_reference": recipe.score_reference,
    }

    def holds_these_scores(file: Path) -> bool:
        columns = ["prompt", *args._sides]
        try:
            stored = pq.read_table(file, columns=[*columns, "fuse_sources"]).to_pydict()
        except (ValueError, OSError):
            return False
        scorers = {entry["name"]: entry["digest"] for entry in next(filter(None, stored.pop("fuse_sources")), [])}
        return scorers == weights and file.stem in splits and stored == splits[file.stem].select_columns(columns)[:]

    owner = claim(
        folder,
        "score",
        identity,
        results=_RESULTS,
        inputs=[recipe.dataset_name, recipe.eval_dataset_name, pivot, *(source.origin for source in sources)],
        overwrite=args.overwrite_output_dir,
        recognise=lambda folder: all(map(holds_these_scores, existing(folder, _RESULTS))),
        is_writer=args.should_save,
        gather=gather_over_ranks,
    )
    with ExitStack() as stack:
        try:
            stack.enter_context(owner)
        except OccupiedFolderError as error:  # here the folder has another flag
            raise OccupiedFolderError(str(error).replace("`output_dir`", "`output_dataset`")) from None
        yield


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
