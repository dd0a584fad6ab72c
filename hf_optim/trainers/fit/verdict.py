"""A run's needs against what the machine has: an error if it cannot fit, a warning if it may not, and remedies."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from hf_optim.trainers.fit.disk import Files, Machine, disk_of
from hf_optim.trainers.fit.memory import EXACT_PARTS, Inference, Parts, Training
from hf_optim.utils.logging import get_logger
from hf_optim.utils.ranks import gather_over_ranks

logger = get_logger(__name__)

_Job = Training | Inference
# Only this share of an inexact part counts towards a refusal.
_SURE_SHARE = 0.7
# The allocator's gaps and the runtime's own memory take the rest.
_USABLE_SHARE = 0.9


class _Shortage(NamedTuple):
    text: str
    is_sure: bool


def check_needs(jobs: Sequence[_Job], files: Sequence[Files], machine: Machine, warns: bool = True) -> None:
    own = [*(found for job in jobs for found in memory_shortages(job, machine)), *_disk_shortages(files)]
    # Hosts may differ, and all must stop if one does.
    shortages = next((found for found in gather_over_ranks(own) if any(s.is_sure for s in found)), own)
    if sure := [shortage.text for shortage in shortages if shortage.is_sure]:
        raise ValueError("\n".join(["This run does not fit.", *sure, "To try it anyway, set `check_fit: false`."]))
    if warns:
        for shortage in shortages:
            logger.warning("This run may not fit. %s", shortage.text)


def memory_shortages(job: _Job, machine: Machine) -> Iterator[_Shortage]:
    likely_needs, least_needs = _needs(job, machine, job.tokens.likely), _needs(job, machine, job.tokens.least)
    for (where, parts, room), (_, least, _) in zip(likely_needs, least_needs, strict=True):
        if sum(parts.values()) > _USABLE_SHARE * room:
            sure = sum(size * (1 if name in EXACT_PARTS else _SURE_SHARE) for name, size in least.items())
            text = f"{job.title} needs about {_listed(parts)} {where}, which has {_size(room)}. {_remedy(job, machine)}"
            yield _Shortage(text, sure > room)


def _needs(job: _Job, machine: Machine, tokens: int) -> list[tuple[str, Parts, float]]:
    """For each kind of memory: its name, what the job puts there, and its size."""
    parts = job.memory(tokens)
    if machine.device is None:
        shared = {name: size * machine.processes for name, size in parts.items()}
        return [("of this host's memory", shared, machine.host)]
    if isinstance(job, Inference):
        return [("on each device", parts, machine.device)]
    host = "of this host's memory", job.host_memory(machine.processes), machine.host
    if job.is_spread and machine.devices > 1:
        return [(f"on the group of {machine.devices} devices", parts, machine.device * machine.devices), host]
    return [("on each device", parts, machine.device), host]


def fits(job: _Job, machine: Machine) -> bool:
    return _fullness(job, machine) <= _USABLE_SHARE


def _fullness(job: _Job, machine: Machine) -> float:
    return max(sum(parts.values()) / room for _, parts, room in _needs(job, machine, job.tokens.likely))


def _remedy(job: _Job, machine: Machine) -> str:
    """Every single change that is enough, or else the fewest that are enough together."""
    candidates: list[tuple[list[str], Any]] = [([], job)]
    while candidates:
        changed: dict[frozenset[str], tuple[list[str], Any]] = {}
        for words, candidate in candidates:
            fullness = _fullness(candidate, machine)
            for word, smaller in candidate.remedies():
                if frozenset([*words, word]) not in changed and _fullness(smaller, machine) < fullness:
                    changed[frozenset([*words, word])] = [*words, word], smaller
        candidates = list(changed.values())
        if enough := [(words, new) for words, new in candidates if fits(new, machine)]:
            offers = [f"{' and '.join(words)}, for {_size(_peak(new, machine))}" for words, new in enough[:3]]
            return f"To make it fit, {'; or '.join(offers)}."
    others = "a smaller model, a lower `max_length`, or more devices under FSDP2"
    if isinstance(job, Inference):
        others = "a smaller model, " + ("or a server (`servers`)" if job.samples else "or larger devices")
    return f"No other setting makes it fit here: use {others}."


def _peak(job: _Job, machine: Machine) -> float:
    return sum(_needs(job, machine, job.tokens.likely)[0][1].values())


def _disk_shortages(files: Sequence[Files]) -> Iterator[_Shortage]:
    disks: dict[int, tuple[float, list[Files]]] = {}
    for entry in files:
        disk, free = disk_of(entry.folder)
        disks.setdefault(disk, (free, []))[1].append(entry)
    for free, entries in disks.values():
        parts = _on_disk(entries, surely=False)
        if sum(parts.values()) <= free:
            continue
        offers = []
        # A limit of 1 keeps two checkpoints while the newer is being written.
        for kept, words in ((2, "`save_total_limit: 1`"), (0, '`save_strategy: "no"`, with which a run cannot resume')):
            size = sum(_on_disk([entry.keeping(kept) for entry in entries], surely=False).values())
            if size <= free:
                offers.append(f"set {words}, for {_size(size)}")
                break
        offers.append(f"free {_size(sum(parts.values()) - free)}, or move `output_dir` or $HF_HOME to another disk")
        text = (
            f"Its files need about {_listed(parts)} on the disk of {entries[-1].folder}, which has {_size(free)} "
            f"free. To make them fit, {'; or '.join(offers)}."
        )
        yield _Shortage(text, sum(_on_disk(entries, surely=True).values()) > free)


def _on_disk(entries: Sequence[Files], surely: bool) -> Parts:
    """At the fullest moment. Entries come in the order in which they are written."""
    kept: Parts = {}
    moments = []
    for entry in entries:
        title = f"{entry.count} {entry.title}" if entry.count > 1 else entry.title
        moments.append({**kept, title: kept.get(title, 0) + entry.added(surely)})
        kept = kept if entry.is_temporary else moments[-1]
    return max(moments, key=lambda parts: sum(parts.values()))


def _listed(parts: Parts) -> str:
    total = sum(parts.values())
    details = ", ".join(f"{name} {_size(size)}" for name, size in parts.items() if size > total / 200)
    return f"{_size(total)} ({details})"


def _size(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"
