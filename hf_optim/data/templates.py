"""From a classification data set to rows of prompt, choices and label."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from string import Formatter
from typing import Any, Self

from datasets import Dataset

from hf_optim.data.columns import spelled_in
from hf_optim.data.errors import brief
from hf_optim.data.load import column_names
from hf_optim.data.store import store_rows

# For a causal model and for a masked one. SST-2's prompts are MeZO's; in RTE, label 0 is entailment.
_TEMPLATES = {
    "sst2": (
        ("{sentence} It was", (" terrible", " great")),
        ("{sentence} It was<mask>.", (" terrible", " great")),
    ),
    "rte": (
        ('{premise}\nDoes it follow that "{hypothesis}"? Answer Yes or No.\nAnswer:', (" Yes", " No")),
        ("{premise}?<mask>, {hypothesis}", (" Yes", " No")),
    ),
}


@dataclass(frozen=True)
class Template:
    """`prompt` names columns in braces. `choices` are the words for the labels 0, 1, and so on."""

    prompt: str
    choices: tuple[str, ...]
    class_names: tuple[str, ...] = ()  # what the data calls those labels, if not by their numbers

    def __post_init__(self) -> None:
        for name, words in (("choices", self.choices), ("class_names", self.class_names)):
            if not all(isinstance(word, str) for word in words):
                raise ValueError(f"`{name}` must be texts, got {list(words)}. In YAML, put each in quotes.")
        if self.class_names and len(self.class_names) != len(self.choices):
            raise ValueError(f"`class_names` needs one name for each of the {len(self.choices)} choices.")

    @classmethod
    def named(cls, name: str, is_masked: bool) -> Self:
        if name not in _TEMPLATES:
            raise ValueError(f"`template={name!r}` is unknown. Use {' or '.join(_TEMPLATES)}, or `prompt_template`.")
        prompt, choices = _TEMPLATES[name][is_masked]
        return cls(prompt, choices)

    def apply(self, rows: Any, name: str) -> Any:
        columns = column_names(rows)
        spellings = {field: spelled_in(field, columns) for field in (*self._fields(), "label")}
        if missing := [field for field, column in spellings.items() if column is None]:
            raise ValueError(
                f"The template needs the columns {missing}, but the {name} data has {columns}. Map yours with "
                f"`--dataset_columns {missing[0]}=NAME`."
            )

        def fill(row: Mapping[Any, Any], index: int) -> dict[str, Any]:
            return self._fill({field: row[column] for field, column in spellings.items()}, index, name)

        if isinstance(rows, Dataset) and len(rows):  # `map` would draw a bar for an instant's work
            return store_rows(lambda: (fill(row, index) for index, row in enumerate(rows)))
        return rows.map(fill, with_indices=True, remove_columns=columns)

    def _fields(self) -> list[str]:
        try:
            parts = [part for part in Formatter().parse(self.prompt) if part[1] is not None]
        except ValueError as error:
            raise ValueError(f"`prompt_template` is malformed ({error}). Double a brace that is text.") from None
        if any(spec or conversion for _, _, spec, conversion in parts):
            raise ValueError("`prompt_template` takes plain column names in braces. Remove the format after the name.")
        if not parts:
            raise ValueError("`prompt_template` names no column. Put one in braces, as in '{sentence} It was'.")
        return [str(part[1]) for part in parts]

    def _fill(self, row: Mapping[str, Any], index: int, name: str) -> dict[str, Any]:
        if any(row[column] is None for column in row if column != "label"):
            raise ValueError(
                f"Row {index} of the {name} data has an empty cell: {brief(dict(row))}. Fill or remove it."
            )
        parts = Formatter().parse(self.prompt)
        prompt = "".join(text + ("" if column is None else str(row[column]).strip()) for text, column, _, _ in parts)
        label = self._label(row["label"])
        if label is None:
            raise ValueError(
                f"Row {index} of the {name} data has the label {row['label']!r}. List the data's labels in "
                f"`class_names`, in the order of the choices {list(self.choices)}."
            )
        return {"prompt": prompt, "choices": list(self.choices), "label": label}

    def _label(self, label: Any) -> int | None:
        """By one rule for numbers and for a table's text: a label's name, else a choice, else an index."""
        text = re.sub(r"\.0+$", "", str(label).strip())
        names = [name.strip() for name in self.class_names or self.choices]
        if text in names:
            return names.index(text)
        if self.class_names or all(name.isdecimal() for name in names):
            return None
        indices = {str(index): index for index in range(-1, len(names))} | {"false": 0, "true": 1}
        return indices.get(text.lower())
