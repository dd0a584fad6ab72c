"""Model cards, from a run's record and the templates in `model_cards/`."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path

import jinja2
from huggingface_hub import EvalResult, ModelCardData, hf_hub_download
from huggingface_hub.repocard import metadata_load

from hf_optim._files import shipped, write_text
from hf_optim._secrets import HUB_ID
from hf_optim.reporting._card_results import publish_evaluation
from hf_optim.reporting._markdown import Markdown, escaped, hub_id, label, link
from hf_optim.reporting._plot import PICTURE_NAME
from hf_optim.reporting._record import RunRecord
from hf_optim.reporting._results import EVALUATION_NAME, Evaluation

_HEADLINE_METRICS = ("preference_accuracy", "rewards/accuracies", "accuracy", "map", "rare_f1", "loss")


def write_card(
    folder: Path,
    record: RunRecord,
    *,
    name: str | None = None,
    repo_id: str | None = None,
    tags: Iterable[str] = (),
) -> None:
    """Write `README.md`. Local paths appear by their last part alone, and never in the metadata."""
    record = record.cleaned()
    name = name or (repo_id or folder.resolve().name).split("/")[-1]
    results = {prefix: result for prefix, result in record.results.items() if result["step"] == record.steps}
    base_model, dataset = hub_id(record.base_model), hub_id(record.dataset)
    pipeline = record.details.get("pipeline", "text-generation") or None
    measured = [
        EvalResult(pipeline or "other", dataset or "custom", f"{label(record.dataset)} ({prefix})", metric, value)
        for prefix, result in results.items()
        for metric, value in result.items()
        if metric in _HEADLINE_METRICS
    ]
    metadata = ModelCardData(
        base_model=base_model,
        datasets=dataset and [dataset],
        library_name="peft" if (folder / "adapter_config.json").exists() else "transformers",
        pipeline_tag=pipeline,
        tags=sorted({"generated_from_trainer", "hf_optim", record.method, *tags}),
        model_name=name,
        eval_results=measured or None,
    )
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(shipped("model_cards")),
        undefined=jinja2.StrictUndefined,
        finalize=escaped,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(link=link, licence=_licence, verbatim=lambda text: Markdown(text.strip()))
    usable_id = repo_id if repo_id and HUB_ID.fullmatch(repo_id) else "path/to/this/model"
    body = environment.get_template(f"{record.method}.md").render(
        name=name, run=record, results=results, pipeline=pipeline, repo_id=Markdown(usable_id)
    )
    write_text(folder / "README.md", f"---\n{metadata.to_yaml()}\n---\n\n{body}")
    if (folder / PICTURE_NAME).exists():
        add_picture(folder / PICTURE_NAME)
    if (folder / EVALUATION_NAME).exists():
        if (evaluation := Evaluation.of(folder)).results:
            publish_evaluation(folder, evaluation)
        else:  # it is of other weights
            (folder / EVALUATION_NAME).unlink()


def add_picture(picture: Path) -> bool:
    """Show a picture in the card beside it, keeping what the user wrote there. False if there is no card."""
    card = picture.with_name("README.md")
    if not card.exists():
        return False
    text, line = card.read_text(encoding="utf-8"), f"![Training curves]({picture.name})\n"
    if line not in text:
        before, heading, after = text.partition("\n## Settings\n")
        write_text(card, f"{before}\n{line}{heading}{after}")
    return True


@cache
def _licence(model: str | None) -> str:
    """The licence in a model's own card. Saving must work offline, so any failure means "not found"."""
    if not model:
        return "not found"
    try:
        metadata = metadata_load(_card_of(model)) or {}
    except Exception:
        return "not found"
    return str(metadata.get("license_name") or metadata.get("license") or "not found")


def _card_of(model: str) -> Path:
    if not hub_id(model):
        return Path(model, "README.md")
    try:
        return Path(hf_hub_download(model, "README.md", local_files_only=True))
    except OSError:
        return Path(hf_hub_download(model, "README.md"))
