"""`hf-optim score`: InfiFPO's scoring step alone, with the scores saved as columns of the data."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pyarrow.parquet as pq
from datasets import Dataset
from trl import ModelConfig

from hf_optim.pipelines.scoring import save_scored
from hf_optim.scoring.fingerprint import digest_rows
from hf_optim.scoring.sources import Source, resolve_sources
from hf_optim.scripts.arguments import FusionArguments, parse_recipe
from hf_optim.scripts.splits import load_splits
from hf_optim.trainers import InfiFPOConfig
from hf_optim.trainers.preference.scores import standard_pairs
from hf_optim.utils.folders import OccupiedFolderError, claim, existing
from hf_optim.utils.options import option
from hf_optim.utils.ranks import gather_over_ranks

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
