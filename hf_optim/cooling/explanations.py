"""Explanations of a step in plain language, whose numbers are all computed."""

import copy
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from hf_optim.cooling.layout import LOADS, PRESSURE_RANGE, TOWER_FEATURES
from hf_optim.cooling.physics import STEP_SECONDS, Array
from hf_optim.cooling.simulation import Day
from hf_optim.cooling.trees import TreePolicy, index_below
from hf_optim.utils.options import optional

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

_RECENT_STEPS = round(3600 / STEP_SECONDS)
_NOTABLE_MISS = 1.0  # K by which water is warmer than its setpoint
# A number, with its unit or with what it names: (47.2, "°C"), (2, "cabinet").
Number = tuple[Decimal, str]
_UNITS = {
    "°C": r"° ?C(?:elsius)?|C|degrees? (?:Celsius|C)|degrees?(?! ?(?i:f\b|fahrenheit|k\b|kelvin))",
    "K": r"K|[Kk]elvins?",
    "kW": r"k[Ww]|KW|kilowatts?(?![- ]hour)",
    "psi": r"psi|PSI",
    "%": r"%|per ?cent",
    "minutes": r"minutes?|min",
}
_NUMBER = re.compile(
    r"(?:\b(?P<names>(?i:cabinet|group|tower|step)) )?"
    r"(?P<sign>[-−\u2013—] ?)?(?<![\w.,/^])(?P<digits>[0-9]+(?:\.[0-9]+)?)"
    rf"(?: ?(?P<unit>{'|'.join(_UNITS.values())}))?(?![\w%°^/]|[.,][0-9])"
)
_STEMS = (
    "zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|(?:thir|four|fif|six|seven|eigh|nine)teen|"
    "(?:twen|thir|for|four|fif|six|seven|eigh|nine)t(?:y|ie)|hundred|thousand|[a-z]+illion|dozen|"
    "first|second|third|fifth|eighth|ninth|twelfth|half|halves|quarter"
)
_NUMBER_WORD = re.compile(
    rf"(?:sub)?(?:{_STEMS})+(?:th)?(?:s|es|fold|ish|ly)?|"
    "(?:halv|doubl|tripl|trebl|(?:quadr|quint|sext|oct)upl)(?:e[ds]?|ing|y)|"
    "once|twice|thrice|single|couple|pairs?|dual|trio|nil|n[ao]ught|minus|negative|squared|cubed|"
    "fortnights?|decades?|century|centuries",
    re.IGNORECASE,
)
_ONE_UNIT = re.compile(r"\ban? (?:degree|kelvin|\w*watt|per ?cent|minute|hour|day|week|month|year)\b", re.IGNORECASE)
# No fact is in these units.
_OTHER_UNIT = re.compile(r"fahrenheit|° ?F|\bhours?\b|\b[kMG]?Wh\b|\bMW\b", re.IGNORECASE)
# In "by step 200 blades had failed", the number that names a step has become a count.
_NAME_AS_COUNT = re.compile(
    r"\b(?:cabinet|group|tower|step) [0-9]+ (?!(?:is|was|has|had|at|in|of|on|and|or|with|the|to|for|as|by)\b)[\w°%]",
    re.IGNORECASE,
)
_ROMAN = re.compile(r"(?=..)M*(?:C[MD]|D?C{0,3})(?:X[CL]|L?X{0,3})(?:I[XV]|V?I{0,3})|[VX]|i{2,3}|i[vx]|[vx]+i+")
# Other scripts have their own digits and number words, and invisible characters can split ours.
_READABLE = re.compile(r"[ -~°−\u2013—\u2018\u2019]*")
_HEADING = re.compile(r"^[A-Za-z ]*:\s*$")
_LIST_MARK = re.compile(r"^\s*(?:[0-9]{1,2}[.)]|[-•#]+)(?:\s+|$)")
CHAT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_UNGROUNDED = "Model text withheld: its numbers failed the check."
_NO_FIGURES = "The model left out the figures."


# What happened at a step, in plain sentences. Every number has a unit or names something, as the guard requires.


class _Place(NamedTuple):
    step: int
    cabinet: int
    group: int  # the cabinet's hottest
    tower: int  # the busiest


def _locate(day: Day, step: int, cabinet: int | None) -> _Place:
    """By default, the cabinet with the hottest group."""
    blades = day.readings.blades[step]
    cabinet = int(blades.max(-1).argmax()) if cabinet is None else int(cabinet)
    return _Place(int(step), cabinet, int(blades[cabinet].argmax()), int(day.readings.fan_power[step].argmax()))


def _control_facts(day: Day, place: _Place) -> list[str]:
    step, cabinet, group, tower = place
    supply, pressure, valves, offset = day.controls
    load = day.layout.split_observation(day.observations[step])[0][cabinet, LOADS][group]
    return [
        f"The controller {_moved(supply[: step + 1, cabinet], 'the supply setpoint')} °C.",
        f"It {_moved(pressure[: step + 1, cabinet], 'the pump pressure')} psi.",
        f"It {_moved(100 * valves[: step + 1, cabinet, group], f'the valve of group {group}')} %, "
        f"for a load of {load:.1f} kW.",
        f"It {_moved(offset[: step + 1, tower], f'the setpoint of tower {tower}')} K above the wet bulb.",
    ]


def _sensor_facts(day: Day, place: _Place) -> list[str]:
    step, cabinet, group, tower = place
    readings = day.readings
    return [
        f"Group {group} is the hottest in cabinet {cabinet}, at {readings.blades[step, cabinet, group]:.1f} °C.",
        f"The supply water is at {readings.supply[step, cabinet]:.1f} °C.",
        f"The tower returns water at {readings.cold_water[step, tower]:.1f} °C, "
        f"and the wet bulb is {_wet_bulb(day, place):.1f} °C.",
    ]


def _maintenance_facts(day: Day, place: _Place) -> list[str]:
    step, cabinet, _, tower = place
    controls, readings = day.controls, day.readings
    recent = readings.blades[max(step + 1 - _RECENT_STEPS, 0) : step + 1, cabinet].max(-1)
    over = int((recent > day.temperature_limit).sum())
    how_long = f"was over the limit for {_minutes(over)}" if over else "was never over the limit"
    findings = []
    miss = readings.supply[step, cabinet] - controls.supply[step, cabinet]
    if miss > _NOTABLE_MISS:
        findings.append(f"The supply water is {miss:.1f} K warmer than its setpoint.")
    tower_setpoint = _wet_bulb(day, place) + controls.tower_offset[step, tower]
    miss = readings.cold_water[step, tower] - tower_setpoint
    if miss > _NOTABLE_MISS:
        findings.append(f"The tower's water is {miss:.1f} K warmer than its setpoint.")
    if round(controls.pressure[step, cabinet], 1) >= PRESSURE_RANGE[1]:
        findings.append("The pump is at its highest pressure, with nothing in reserve.")
    return [
        f"In the last {_minutes(len(recent))} the cabinet peaked at {recent.max():.1f} °C and {how_long}.",
        *(findings or ["The water is as cold as its setpoints ask, or nearly, and the pump has pressure in reserve."]),
    ]


def _display_facts(day: Day, place: _Place) -> list[str]:
    step, cabinet, group, _ = place
    readings, limit = day.readings, day.temperature_limit
    excess = readings.blades[step, cabinet, group] - limit
    gap = f"{abs(excess):.1f} K" if abs(excess) >= 0.05 else "just"
    return [
        f"Cabinet {cabinet} is {gap} {'over' if excess > 0 else 'under'} the limit of {limit:g} °C.",
        f"The site's fans draw {readings.fan_power[step].sum():.1f} kW "
        f"and its pumps {readings.pump_power[step].sum():.1f} kW.",
    ]


def _tree_path(day: Day, place: _Place, tree: TreePolicy) -> list[str]:
    """For the setpoints that `_control_facts` names."""
    tree = copy.copy(tree)
    tree.reset(day.layout)
    observation = day.observations[place.step]
    decisions = tree.decision_path(observation, cabinet=place.cabinet, tower=place.tower)
    names = "supply", "pressure", f"valve_{place.group}", "tower_offset"
    path = [f"The tree gives {decisions[name]}." for name in names]
    if not np.array_equal(tree.act(observation), day.actions[place.step]):
        path.append("The tree was not in control: its reasons may not be the controller's.")
    return path


def _moved(history: Array, name: str) -> str:
    now = round(history[-1], 1)
    if len(history) == 1:
        return f"set {name} to {now:.1f}"
    before = round(history[-2], 1)
    if now == before:
        return f"held {name} at {now:.1f}"
    return f"{'raised' if now > before else 'lowered'} {name} to {now:.1f}"


def _wet_bulb(day: Day, place: _Place) -> float:
    towers = day.layout.split_observation(day.observations[place.step])[1]
    return float(towers[place.tower, TOWER_FEATURES.index("wet_bulb")])


def _minutes(steps: int) -> str:
    minutes = steps * STEP_SECONDS / 60
    return f"{minutes:g} {'minute' if minutes == 1 else 'minutes'}"


# The guard: a sentence passes only if every number in it is a fact.


def sentences(text: str) -> list[str]:
    """As they would be shown: without headings, list marks, emphasis or quotes."""
    lines = (_HEADING.sub("", _LIST_MARK.sub("", line)) for line in re.sub('[*`"“”]', "", text).splitlines())
    parts = (part for line in lines for part in re.split(r"(?<=[.!?]) ", " ".join(line.split())))
    return [part for part in parts if any(map(str.isalnum, part))]


def numbers_in(texts: Iterable[str]) -> set[Number]:
    return {_read(match) for text in texts for match in _NUMBER.finditer(text)}


def is_grounded(sentence: str, known: set[Number]) -> bool:
    """Whether each number is written in digits, and is a known one with the same unit. No number in words passes."""
    rest = _NUMBER.sub(" ", sentence)
    if not _READABLE.fullmatch(sentence) or re.search("[0-9]", rest) or _ONE_UNIT.search(rest):
        return False
    # A closing dash would become the sign of the next sentence's number.
    if _OTHER_UNIT.search(sentence) or _NAME_AS_COUNT.search(sentence) or sentence.endswith(tuple("-−\u2013—")):
        return False
    if any(_NUMBER_WORD.fullmatch(word) or _ROMAN.fullmatch(word) for word in re.findall("[A-Za-z]+", rest)):
        return False
    return numbers_in([sentence]) <= known


def _read(match: re.Match[str]) -> Number:
    value = Decimal(match["digits"])
    if match["unit"]:
        kind = next(unit for unit, spellings in _UNITS.items() if re.fullmatch(spellings, match["unit"]))
    else:
        kind = (match["names"] or "").lower()
    return value.copy_negate() if match["sign"] else value, kind


# Four agents that speak in turn, each after reading the facts and those before it.


_AGENTS = {
    "control": (_control_facts, "Tell the operator what the controller did."),
    "sensor": (_sensor_facts, "Tell the operator what the sensors read."),
    "maintenance": (_maintenance_facts, "Tell the operator whether the equipment needs attention."),
    "display": (_display_facts, "Sum up the state of the cabinet for the operator."),
}


class _Message(NamedTuple):
    """What one agent says."""

    kept: tuple[str, ...]  # the model's sentences that are shown
    dropped: int  # how many are not
    fallback: tuple[str, ...]  # facts in their place
    note: str  # what went wrong, if anything

    @property
    def text(self) -> str:
        return " ".join(self.kept + self.fallback)

    def __str__(self) -> str:
        note = f"{self.note} Plain facts:".strip() if self.fallback else self.note
        return " ".join([*self.kept, *([f"[{note}]"] if note else []), *self.fallback])


@dataclass(frozen=True)
class Explanation:
    """What `explain` says, to be printed. It holds no number beyond those of `facts` and `decision_path`.

    Attributes:
        step: The step that it explains.
        cabinet: The cabinet.
        facts: Computed sentences about this cabinet at this step.
        decision_path: The tree's reasons; empty without a tree.
        messages: By agent: "control", "sensor", "maintenance", "display". Each has its `text`, the model's sentences
            that were `kept`, the count of those `dropped`, and the `fallback` facts that stand in for them.
    """

    step: int
    cabinet: int
    facts: tuple[str, ...]
    decision_path: tuple[str, ...]
    messages: dict[str, _Message]

    def __str__(self) -> str:
        spoken = (f"{agent.capitalize()}: {message}" for agent, message in self.messages.items())
        return "\n".join([f"Cabinet {self.cabinet} at step {self.step}", *spoken, *self.decision_path])


def explain(
    day: Day,
    step: int,
    *,
    tree: TreePolicy | None = None,
    model: "str | os.PathLike[str] | PreTrainedModel | None" = CHAT_MODEL,
    processing_class: "PreTrainedTokenizerBase | None" = None,
    cabinet: int | None = None,
    progress: bool = True,
) -> Explanation:
    """Say in English what the controller did at a step of `day`, and what followed.

    Control, sensor, maintenance and display agents speak in turn. Each is given the computed facts, the tree's path
    and the checked messages before its own. A sentence is shown only if each of its numbers is in digits and is among
    the facts, with the same unit. Otherwise the agent's facts stand in for it, marked as such. The check cannot tell
    whether a true number is attached to the right thing, or whether a sentence without numbers is true.

    Rounded or derived numbers, numbers in English words and characters beyond ASCII also stop a sentence. The number
    words of other languages are not known. The default model mostly copies its facts, and in a model-labelled sample of
    nine sentences put one true number on the wrong thing. LC-Opt's configuration agent is left out.

    Args:
        day: From `simulate`.
        step: Counted from 0.
        tree: From `distill`. Its path gives the reasons for the setpoints.
        model: A chat model, or its name or folder (safetensors, no remote code). None gives the plain facts.
        processing_class: Its tokenizer; by default, that of the model's name or folder.
        cabinet: By default, the one with the hottest group after the step.
        progress: Whether to show a bar.
    """
    if not isinstance(day, Day):
        raise TypeError(f"`day` must be what `simulate` returns, got {day!r:.80}.")
    if not isinstance(tree, TreePolicy | None):
        raise TypeError(f"`tree` must be a `TreePolicy`, such as `distill(controller)`; got {tree!r:.80}.")
    if model is None and processing_class is not None:
        raise ValueError("`processing_class` has no use without a `model`. Pass both or neither.")
    index_below(len(day.actions)).check("step", step)
    optional(index_below(day.layout.cabinets)).check("cabinet", cabinet)
    place = _locate(day, step, cabinet)
    own = {agent: compute(day, place) for agent, (compute, _) in _AGENTS.items()}
    facts = [
        f"This is cabinet {place.cabinet} at step {place.step}.",
        *(fact for some in own.values() for fact in some),
    ]
    path = [] if tree is None else _tree_path(day, place, tree)
    if model is None:
        messages = {agent: _Message((), 0, tuple(some), "") for agent, some in own.items()}
    else:
        from hf_optim.cooling.chat import Chat

        chat, known, messages = Chat(model, processing_class), numbers_in(facts + path), {}
        for agent in tqdm(_AGENTS, desc="Explaining", unit="agent", delay=2, disable=not progress):
            answer = chat(*_turns(agent, own[agent], facts, path, messages))
            messages[agent] = _checked(answer, own[agent], known, messages)
    return Explanation(place.step, place.cabinet, tuple(facts), tuple(path), messages)


def _turns(agent: str, own: list[str], facts: list[str], path: list[str], earlier: dict[str, _Message]) -> list[str]:
    """The task has a turn of its own: within one, small models copy the earlier messages."""
    sections = {
        "The decision tree's path": path,
        "Facts": [fact for fact in facts if fact not in own],
        "What other agents have said": [f"{name}: {message.text}" for name, message in earlier.items()],
    }
    listed = ("\n".join([f"{title}:", *lines]) for title, lines in sections.items() if lines)
    return [
        "\n\n".join([f"You are the {agent} agent of a liquid-cooled data centre.", *listed]),
        "Understood. What are my own facts?",
        f"{' '.join(own)}\n\n{_AGENTS[agent][1]} Rewrite these facts briefly, with the same numbers and units.",
    ]


def _checked(answer: str, own: list[str], known: set[Number], earlier: dict[str, _Message]) -> _Message:
    """Repetition is left out. Facts make up for what is dropped, or for an answer that passes them by."""
    said = {sentence for message in earlier.values() for sentence in message.kept + message.fallback}
    written = [sentence for sentence in dict.fromkeys(sentences(answer)) if sentence not in said]
    kept = tuple(sentence for sentence in written if is_grounded(sentence, known))
    dropped, unsaid = len(written) - len(kept), tuple(fact for fact in own if fact not in kept)
    if dropped:
        return _Message(kept, dropped, unsaid, _UNGROUNDED)
    if not numbers_in(kept) & numbers_in(own):
        return _Message(kept, 0, unsaid, _NO_FIGURES)
    return _Message(kept, 0, (), "")
