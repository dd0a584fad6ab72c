"""Column names: those with a meaning, their spellings, and the user's own mapping."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from hf_optim.data._errors import MissingColumnError, Row, RowError

Columns = Mapping[str, str | None]

PAIR = ("chosen", "rejected", "chosen_pivot")
STANDARD = ("prompt", *PAIR, "completion", "label", "completions", "scores", "weight")
TEMPLATE = ("tools", "chat_template_kwargs")
CONVERSATION = ("messages", "conversations", "conversation")
LABEL = ("label", "kto_tag", "tag")
# Each is read only where the standard column is absent.
SYNONYMS = {
    "prompt": ("question", "instruction", "query"),
    "chosen": ("preferred_output", "chosen_response"),
    "rejected": ("non_preferred_output", "rejected_response"),
    "completion": ("output", "response", "answer"),
    "completions": ("outputs", "responses"),
    "label": LABEL[1:],
}
SET_ASIDE = "original_"
CONTEXT = ("system", "system_prompt", "history")
# Columns that exist only to be turned into standard ones.
CONVERTED = frozenset(
    {"input", "score", "rank", "ranks", *CONTEXT, *CONVERSATION}.union(*SYNONYMS.values()),
)
KNOWN = CONVERTED.union(STANDARD, TEMPLATE)


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.replace("\ufeff", "").strip().casefold())


class ColumnNames:
    """Gives columns our names: by the user's mapping first, then ignoring case and spaces."""

    def __init__(self, columns: Columns | None) -> None:
        self.columns = dict(columns or {})
        self._displaced = {_plain(ours) for ours in self.columns}
        self._renamings: dict[tuple[str, ...], list[str]] = {}

    def check(self, found: Collection[str], source: str) -> None:
        """Refuse a mapping that names a column the data lacks, or a meaning that we do not have."""
        spellings = {_plain(name) for name in found}
        wanted = [theirs for theirs in self.columns.values() if theirs is not None]
        missing = [theirs for theirs in wanted if _plain(theirs) not in spellings]
        if missing and all(_plain(ours) in spellings and theirs in KNOWN for ours, theirs in self.columns.items()):
            turned = {theirs: ours for ours, theirs in self.columns.items()}
            raise ValueError(f"`columns` is the other way round: it maps our name to yours. Pass columns={turned}.")
        if missing:
            raise MissingColumnError(source, missing, found)
        meant = [ours for ours, theirs in self.columns.items() if theirs is not None or _plain(ours) not in spellings]
        if unknown := [ours for ours in meant if ours not in KNOWN and not is_score_column(ours)]:
            raise ValueError(f"The keys {unknown} of `columns` mean nothing here. Choose from {sorted(KNOWN)}.")
        if len(set(wanted)) < len(wanted):
            raise ValueError(f"`columns` gives one column two meanings: {self.columns}. Name each column once.")

    @property
    def prompt_is_instruction(self) -> bool:
        return _plain(self.columns.get("prompt") or "") == "instruction"

    def count_known(self, found: Iterable[str]) -> int:
        """How many of these cells could be the name of a column that we read."""
        mapped = {_plain(name) for pair in self.columns.items() for name in pair if name}
        return len({_plain(name) for name in found} & (KNOWN | mapped))

    def resolve(self, found: Iterable[str]) -> list[str]:
        key = tuple(found)
        if key not in self._renamings:
            names = [self._resolve_one(name, key) for name in key]
            if clashing := [theirs for theirs, ours in zip(key, names, strict=True) if names.count(ours) > 1]:
                raise RowError(f"the columns {clashing} have the same name. Rename or remove all but one.")
            self._renamings[key] = names
        return self._renamings[key]

    def rename(self, row: Row) -> Row:
        return dict(zip(self.resolve(row), row.values(), strict=True))

    def _resolve_one(self, name: str, found: tuple[str, ...]) -> str:
        plain = _plain(name)
        for ours, theirs in self.columns.items():
            if theirs is not None and (name == theirs or (theirs not in found and plain == _plain(theirs))):
                return ours
        if plain in self._displaced:
            return SET_ASIDE + name
        return plain if plain in KNOWN else name


def spelled_in(name: str, found: Collection[str]) -> str | None:
    """`name` if it is there, or else the one column that differs from it in case or spaces alone."""
    alike = [name] if name in found else [other for other in found if _plain(other) == _plain(name)]
    return alike[0] if len(alike) == 1 else None


def unfinished_among(row: Row, sides: Sequence[str]) -> frozenset[int]:
    """Which of these columns hold a response that was cut off, by the row's list `unfinished`."""
    return frozenset(index for index, side in enumerate(sides) if side in (row.get("unfinished") or ()))


def is_score_column(name: str) -> bool:
    """Numbers that trainers read beside a pair."""
    return name.endswith("_logps") or name in ("score_chosen", "score_rejected")
