"""`hf_optim_evaluation.json`: what was measured on a saved model, and how it reads as a table."""

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from hf_optim._formats import read_record, write_record
from hf_optim._secrets import safe_facts
from hf_optim.reporting._estimates import Estimate
from hf_optim.scoring._fingerprint import digest, digest_files

EVALUATION_NAME = "hf_optim_evaluation.json"
FORMAT_VERSION = 1
_DECISIVE_FILES = (
    *("*config.json", "tokenizer.json", "tokenizer.model", "vocab.*", "merges.txt", "*_tokens*.json"),
    *("chat_template.*", "additional_chat_templates/*", "*.py"),
)
# Saving the same model again may change these.
_IDLE_KEYS = ("transformers_version", "peft_version", "use_cache", "is_local", "local_files_only")
Table = list[list[str]]


@dataclass(frozen=True)
class Result:
    dataset: str
    metric: str
    rows: int
    is_share: bool
    after: Estimate
    before: Estimate | None = None
    change: Estimate | None = None
    before_model: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)


@dataclass
class Evaluation:
    weights: str  # a digest of the files of the model that was measured
    results: list[Result] = field(default_factory=list)
    by_difficulty: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def of(cls, folder: Path) -> Self:
        """What is stored in `folder` about the model that it holds now."""
        model, weights = _digests(folder)
        stored = cls.load(folder / EVALUATION_NAME) if (folder / EVALUATION_NAME).exists() else None
        # The first release digested the weights alone.
        return replace(stored, weights=model) if stored and stored.weights in (model, weights) else cls(model)

    @classmethod
    def load(cls, file: Path) -> Self:
        with read_record(file, FORMAT_VERSION) as content:
            for result in content["results"]:
                result |= {key: Estimate(**result[key]) for key in ("after", "before", "change") if result[key]}
            return cls(**{**content, "results": [Result(**result) for result in content["results"]]})

    def add(self, results: list[Result]) -> None:
        """A new measurement replaces an earlier one of the same metric on the same data."""
        self.results = list(
            {(r.dataset, r.metric, r.rows, r.settings.get("data")): r for r in self.results + results}.values()
        )

    def save(self, file: Path) -> None:
        content = asdict(self)
        for result in content["results"]:
            result |= {key: value._asdict() for key, value in result.items() if isinstance(value, Estimate)}
        write_record(file, FORMAT_VERSION, safe_facts(content))


def _digests(folder: Path) -> tuple[str, str | None]:
    """Of all that decides the model's answers, with an adapter's local base; and of its safetensors, if it has any."""
    safe = list(folder.glob("*.safetensors"))
    weights = digest_files(safe or folder.glob("*model*.bin"))
    parts: list[Any] = [weights]
    for file in sorted(file for pattern in _DECISIVE_FILES for file in folder.glob(pattern)):
        if not file.name.endswith("config.json"):
            parts.append(digest_files([file]))
            continue
        config = json.loads(file.read_bytes())
        base = config.get("base_model_name_or_path")
        if base and Path(base).is_dir() and not Path(base).samefile(folder):
            parts.append(_digests(Path(base))[0])
        parts.append({key: _unordered(value) for key, value in sorted(config.items()) if key not in _IDLE_KEYS})
    return digest(parts), weights if safe else None


def _unordered(value: Any) -> Any:
    """PEFT writes its sets of modules in any order."""
    return sorted(value, key=str) if isinstance(value, list) and all(isinstance(x, str) for x in value) else value


def results_table(results: list[Result]) -> Table:
    compares = any(result.before for result in results)
    table = [["Data", "Metric", "Rows", *(["Before", "After", "Change"] if compares else ["Value"])]]
    for result in results:
        cells = [_cell(result.before, result.is_share), _cell(result.after, result.is_share)]
        cells = [*cells, _cell(result.change, result.is_share, "+")] if compares else cells[1:]
        table.append([result.dataset, result.metric, str(result.rows), *cells])
    return table


def results_text(results: list[Result]) -> str:
    return f"{aligned(results_table(results))}\n\nBrackets hold 95% confidence intervals."


def difficulty_table(rows: list[dict[str, Any]]) -> Table:
    header = ["Difficulty", "Problems", "Model", "Accuracy", "Mean tokens", "Long answers"]
    figures = "{difficulty}", "{problems}", "{model}", "{accuracy:.1%}", "{mean_tokens:.1f}", "{long_share:.0%}"
    return [header, *([figure.format(**row) for figure in figures] for row in rows)]


def aligned(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def _cell(estimate: Estimate | None, is_share: bool, sign: str = "") -> str:
    if estimate is None:
        return ""
    digits = 1 if is_share or abs(estimate.value) >= 100 else 2
    value, low, high = (x if x is None else f"{x * (100 if is_share else 1):{sign}.{digits}f}" for x in estimate)
    return f"{value}{'%' * (is_share and not sign)}" + (f" ({low} to {high})" if low else "")
