"""An evaluation in a model card, ours or anyone's: a section of the text, and entries in `model-index`."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub.repocard import REGEX_YAML_BLOCK

from hf_optim._files import write_text
from hf_optim.reporting._difficulty import DIFFICULTY_PICTURE, summary
from hf_optim.reporting._markdown import escaped, hub_id, link, table
from hf_optim.reporting._results import EVALUATION_NAME, Evaluation, Result, difficulty_table, results_table

_START, _END = "<!-- hf_optim evaluation -->", "<!-- end of hf_optim evaluation -->"
_OURS = {"evaluator": "hf_optim"}


def read_card(folder: Path) -> tuple[dict[str, Any], str]:
    """The metadata and the text; both empty if there is no card."""
    card = folder / "README.md"
    text = card.read_text(encoding="utf-8") if card.exists() else ""
    block = REGEX_YAML_BLOCK.search(text)
    try:
        metadata = dict(yaml.safe_load(block[2]) or {}) if block else {}
        _ = [entry["results"][:] for entry in metadata.get("model-index") or ()]
    except (yaml.YAMLError, TypeError, ValueError, KeyError) as error:
        raise ValueError(f"The metadata of {card} is not valid ({error!r:.200}). Correct it, or remove it.") from error
    return metadata, text[block.end() :] if block else text


def publish_evaluation(folder: Path, evaluation: Evaluation) -> None:
    """Store it beside the weights, and replace the card's earlier one. Whatever the user wrote there stays."""
    card, file, name = folder / "README.md", folder / EVALUATION_NAME, folder.resolve().name
    metadata, text = read_card(folder)
    written = re.search(f"{_START}\n(.*)\n{_END}\n?", text, flags=re.DOTALL)
    if written and not (file.exists() and _is_unedited(written[1], Evaluation.load(file), folder)):
        text = text.replace(written[0], f"{written[1]}\n\n{_START}\n{_END}\n")
    index = metadata.get("model-index") or [{"name": name, "results": []}]
    others = [entry for entry in index[0]["results"] if entry.get("dataset", {}).get("args") != _OURS]
    index[0]["results"] = others + _entries(evaluation.results)
    section = f"{_START}\n{_section(evaluation, folder)}\n{_END}\n"
    text, replaced = re.subn(f"{_START}.*{_END}\n?", lambda _: section, text, flags=re.DOTALL)
    if not replaced:
        text = text.replace("## Results\n\nThese weights have not been evaluated.\n\n", "")
        before, heading, after = (text or f"\n# {escaped(name)}\n").partition("\n## Settings\n")
        text = f"{before}\n{section}{heading}{after}"
    block = REGEX_YAML_BLOCK.search(card.read_text(encoding="utf-8")) if card.exists() else None
    write_text(card, f"---\n{_with_index(block[2] if block else '', metadata, index)}---\n{text}")
    evaluation.save(file)


def _is_unedited(section: str, earlier: Evaluation, folder: Path) -> bool:
    """Links are left out, since whether a name is a Hub id or a folder depends on the working directory."""
    lines = set(_section(earlier, folder).splitlines())
    return all(line in lines or re.fullmatch(r'"Before" is \S+\.', line) for line in section.splitlines())


def _with_index(header: str, metadata: dict[str, Any], index: list[Any]) -> str:
    """Only `model-index` is written anew, so that the header keeps its comments and its layout."""
    dump: Callable[[Any], Any] = partial(yaml.safe_dump, sort_keys=False, allow_unicode=True)
    others = re.sub(r"^model-index:.*\n(?:[ -].*\n|\n)*", "", f"{header}\n", flags=re.MULTILINE).strip("\n")
    spliced, whole = f"{others}\n{dump({'model-index': index})}".lstrip("\n"), {**metadata, "model-index": index}
    with suppress(yaml.YAMLError):
        if yaml.safe_load(spliced) == whole:
            return spliced
    return dump(whole)


def _entries(results: list[Result]) -> list[dict[str, Any]]:
    return [
        {
            "task": {"type": "text-generation"},
            "dataset": {"name": name, "type": name if "/" in name and hub_id(name) else "custom", "args": dict(_OURS)},
            "metrics": [{"type": r.metric, "value": r.after.value} for r in results if r.dataset == name],
        }
        for name in dict.fromkeys(result.dataset for result in results)
    ]


def _section(evaluation: Evaluation, folder: Path) -> str:
    parts = ["## Evaluation"]
    for before in dict.fromkeys(result.before_model for result in evaluation.results):
        parts += [f'"Before" is {link(before)}.'] if before else []
        parts.append(table(results_table([result for result in evaluation.results if result.before_model == before])))
    parts.append(f"Brackets hold 95% confidence intervals. `{EVALUATION_NAME}` has the settings.")
    if evaluation.by_difficulty:
        parts += [
            "### By difficulty",
            summary(evaluation.by_difficulty),
            table(difficulty_table(evaluation.by_difficulty)),
        ]
        parts += [f"![By difficulty]({DIFFICULTY_PICTURE})"] * (folder / DIFFICULTY_PICTURE).exists()
    return "\n\n".join(parts)
