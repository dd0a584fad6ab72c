"""Four agents that speak in turn, each after reading the facts and those before it."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from tqdm.auto import tqdm

from hf_optim._options import optional
from hf_optim.cooling._day import Day
from hf_optim.cooling._explaining.facts import (
    control_facts,
    display_facts,
    locate,
    maintenance_facts,
    sensor_facts,
    tree_path,
)
from hf_optim.cooling._explaining.guard import Number, is_grounded, numbers_in, sentences
from hf_optim.cooling._trees.policy import TreePolicy, index_below

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

CHAT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_AGENTS = {
    "control": (control_facts, "Tell the operator what the controller did."),
    "sensor": (sensor_facts, "Tell the operator what the sensors read."),
    "maintenance": (maintenance_facts, "Tell the operator whether the equipment needs attention."),
    "display": (display_facts, "Sum up the state of the cabinet for the operator."),
}
_UNGROUNDED = "Model text withheld: its numbers failed the check."
_BESIDE_THE_POINT = "The model left out the figures."


class Message(NamedTuple):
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
    messages: dict[str, Message]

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
    place = locate(day, step, cabinet)
    own = {agent: compute(day, place) for agent, (compute, _) in _AGENTS.items()}
    facts = [
        f"This is cabinet {place.cabinet} at step {place.step}.",
        *(fact for some in own.values() for fact in some),
    ]
    path = [] if tree is None else tree_path(day, place, tree)
    if model is None:
        messages = {agent: Message((), 0, tuple(some), "") for agent, some in own.items()}
    else:
        from hf_optim.cooling._explaining.chat import Chat

        chat, known, messages = Chat(model, processing_class), numbers_in(facts + path), {}
        for agent in tqdm(_AGENTS, desc="Explaining", unit="agent", delay=2, disable=not progress):
            answer = chat(*_turns(agent, own[agent], facts, path, messages))
            messages[agent] = _checked(answer, own[agent], known, messages)
    return Explanation(place.step, place.cabinet, tuple(facts), tuple(path), messages)


def _turns(agent: str, own: list[str], facts: list[str], path: list[str], earlier: dict[str, Message]) -> list[str]:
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


def _checked(answer: str, own: list[str], known: set[Number], earlier: dict[str, Message]) -> Message:
    """Repetition is left out. Facts make up for what is dropped, or for an answer that passes them by."""
    said = {sentence for message in earlier.values() for sentence in message.kept + message.fallback}
    written = [sentence for sentence in dict.fromkeys(sentences(answer)) if sentence not in said]
    kept = tuple(sentence for sentence in written if is_grounded(sentence, known))
    dropped, unsaid = len(written) - len(kept), tuple(fact for fact in own if fact not in kept)
    if dropped:
        return Message(kept, dropped, unsaid, _UNGROUNDED)
    if not numbers_in(kept) & numbers_in(own):
        return Message(kept, 0, unsaid, _BESIDE_THE_POINT)
    return Message(kept, 0, (), "")
