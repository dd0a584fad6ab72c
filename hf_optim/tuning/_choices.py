"""A user's choices between outcomes, asked for in the terminal or read from a file."""

import os
from dataclasses import astuple, dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from hf_optim._files import write_text
from hf_optim._options import COUNT, SHARE, WHOLE

_OCTAVES = 7

Outcome = tuple[float, float]


@dataclass(frozen=True)
class Choice:
    """An outcome that a user preferred, and the one that they rejected. All four numbers lie between 0 and 1.

    Attributes:
        preferred_spent: The share of the budget that the preferred outcome took.
        preferred_score: Its score, on the scale of `ScoreScale`.
        rejected_spent: The share that the other took.
        rejected_score: Its score.
    """

    preferred_spent: float
    preferred_score: float
    rejected_spent: float
    rejected_score: float

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not SHARE.holds(value):
                raise ValueError(f"`{name}` must be a number from 0 to 1, got {value!r}. Write 40% as 0.4.")


_COLUMNS = [field.name for field in fields(Choice)]


def ask_choices(count: int = 20, *, path: str | os.PathLike[str] | None = None, seed: int = 0) -> list[Choice]:
    """Ask in the terminal which of two outcomes is better, where the higher score also costs more.

    Args:
        count: The number of questions.
        path: A CSV file in which each answer is saved. Questions that it already answers are not asked again.
        seed: Of the questions.

    Returns:
        The answers, for `fit_utility`.
    """
    COUNT.check("count", count)
    WHOLE.check("seed", seed)
    if path is not None and Path(path).suffix != ".csv":
        raise ValueError(f"The answers are saved as CSV, so `path` must end in .csv; got {path}.")
    choices = read_choices(path) if path is not None and Path(path).exists() else []
    for number, (cheap, dear) in list(enumerate(questions(count, seed), start=1))[len(choices) :]:
        print(f"\nQuestion {number} of {count}. Scores run from 0 to 100.")
        for label, (spent, score) in enumerate((cheap, dear), start=1):
            print(f"  {label}: a score of {100 * score:.1f} for {spent:.0%} of the budget")
        choices.append(Choice(*cheap, *dear) if _answer() == "1" else Choice(*dear, *cheap))
        if path is not None:
            rows = [_COLUMNS, *map(astuple, choices)]
            write_text(Path(path), "".join(",".join(map(str, row)) + "\n" for row in rows))
    return choices


def read_choices(path: str | os.PathLike[str]) -> list[Choice]:
    """The choices in the table at `path`, which has the columns of `Choice` and any format of `load_feedback`."""
    from hf_optim.data._plain import load_rows

    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no file {path}. Give a table with the columns {_COLUMNS}.")
    choices = []
    for number, row in enumerate(load_rows(os.fspath(path)), start=1):
        row = {name.strip().lower().replace(" ", "_"): value for name, value in row.items()}
        if missing := [name for name in _COLUMNS if name not in row]:
            raise ValueError(f"{path} lacks the columns {missing}. It has {list(row)}.")
        try:
            choices.append(Choice(*(_number(row[name]) for name in _COLUMNS)))
        except ValueError as error:
            raise ValueError(f"{path}, row {number} below the header: {error}") from None
    return choices


def questions(count: int, seed: int) -> list[tuple[Outcome, Outcome]]:
    """Cheap and dear outcomes. Their exchange rates are spread evenly in the logarithm, to resolve small penalties."""
    rng = np.random.default_rng(seed)
    pairs = []
    for rate in rng.permutation(np.logspace(-_OCTAVES, 0, count, base=2)):
        extra = rng.integers(25, 91) / 100
        spent = rng.integers(1, round(100 * (1 - extra)) + 1) / 100
        gain = max(round(float(rate * extra), 3), 0.001)
        score = rng.uniform(0.5, 1.0) * (1 - gain)
        cheap = round(float(spent), 2), round(score, 3)
        pairs.append((cheap, (round(float(spent + extra), 2), round(cheap[1] + gain, 3))))
    return pairs


def _answer() -> str:
    try:
        while (answer := input("Which would you rather have, 1 or 2? ").strip()) not in ("1", "2"):
            print("Type 1 or 2.")
    except EOFError:
        raise ValueError("The input ended before all questions were answered. Use a terminal, or a file.") from None
    return answer


def _number(value: Any) -> Any:
    """Spreadsheets write 0.4 also as 0,4 and 40%."""
    if not isinstance(value, str):
        return value
    text = value.strip().replace(",", ".")
    try:
        return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        return value
