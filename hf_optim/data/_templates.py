"""From a classification data set to rows of prompt, choices and label."""

from collections.abc import Mapping
from dataclasses import dataclass
from string import Formatter
from typing import Any, Self

from hf_optim.data._errors import brief


@dataclass(frozen=True)
class Template:
    """`prompt` names columns in braces. `choices` are the words for the labels 0, 1, and so on."""

    prompt: str
    choices: tuple[str, ...]

    @classmethod
    def named(cls, name: str, is_masked: bool) -> Self:
        if name not in _TEMPLATES:
            raise ValueError(f"`template={name!r}` is unknown. Use {' or '.join(_TEMPLATES)}, or `prompt_template`.")
        return cls(*_TEMPLATES[name][is_masked])

    def apply(self, rows: Any, name: str) -> Any:
        columns = rows.column_names or list(next(iter(rows)))
        if missing := [column for column in (*self._fields(), "label") if column not in columns]:
            raise ValueError(
                f"The template needs the columns {missing}, but the {name} data has {columns}. Map yours with "
                f"`--dataset_columns {missing[0]}=NAME`."
            )
        return rows.map(self._fill, with_indices=True, fn_kwargs={"name": name}, remove_columns=columns)

    def _fields(self) -> list[str]:
        try:
            names = [name for _, name, _, _ in Formatter().parse(self.prompt) if name is not None]
        except ValueError as error:
            raise ValueError(f"`prompt_template` is malformed ({error}). Double a brace that is text.") from None
        if not names:
            raise ValueError("`prompt_template` names no column. Put one in braces, as in '{sentence} It was'.")
        return names

    def _fill(self, row: Mapping[str, Any], index: int, name: str) -> dict[str, Any]:
        if any(row[column] is None for column in self._fields()):
            raise ValueError(
                f"Row {index} of the {name} data has an empty cell: {brief(dict(row))}. Fill or remove it."
            )
        parts = Formatter().parse(self.prompt)
        prompt = "".join(text + ("" if column is None else str(row[column]).strip()) for text, column, _, _ in parts)
        return {"prompt": prompt, "choices": list(self.choices), "label": self._label(row["label"])}

    def _label(self, label: Any) -> Any:
        """A table's cells are text."""
        is_index = isinstance(label, str) and label.isdecimal() and label not in map(str.strip, self.choices)
        return int(label) if is_index else label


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
