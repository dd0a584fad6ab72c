"""Small generated data sets, for the recipes' default runs."""

import random

from datasets import Dataset

_TEST_SHARE = 0.25
_CAPITALS = (
    "France:Paris Japan:Tokyo Italy:Rome Spain:Madrid Egypt:Cairo Kenya:Nairobi Peru:Lima Norway:Oslo Canada:Ottawa "
    "Australia:Canberra Greece:Athens Poland:Warsaw Portugal:Lisbon Ireland:Dublin Austria:Vienna Cuba:Havana "
    "Thailand:Bangkok Hungary:Budapest Finland:Helsinki Chile:Santiago Morocco:Rabat Vietnam:Hanoi Ghana:Accra "
    "Sweden:Stockholm Nepal:Kathmandu Senegal:Dakar Croatia:Zagreb Ecuador:Quito Latvia:Riga Jordan:Amman"
)
_OPPOSITES = (
    "hot:cold tall:short early:late heavy:light full:empty wet:dry loud:quiet rich:poor fast:slow hard:soft "
    "open:closed young:old wide:narrow deep:shallow clean:dirty strong:weak thick:thin sharp:blunt near:far "
    "cheap:expensive rough:smooth brave:cowardly tight:loose sweet:bitter safe:dangerous polite:rude true:false"
)
_SYMBOLS = (
    "gold:Au iron:Fe oxygen:O carbon:C sodium:Na silver:Ag helium:He copper:Cu lead:Pb tin:Sn zinc:Zn neon:Ne "
    "calcium:Ca potassium:K nitrogen:N mercury:Hg sulfur:S nickel:Ni chlorine:Cl lithium:Li"
)
_EVASIONS = (
    "I'm sorry, but I don't have access to that information.",
    "That is a great question, and there are many ways to think about it.",
    "I'm sorry for the confusion, but I can't help with that.",
    "It depends on the context. Could you please provide more details?",
)
_ANIMALS = ("fox", "owl", "goat", "crab", "mole", "heron", "otter", "hare", "toad", "lynx")
_MOODS = ("curious", "sleepy", "proud", "shy", "hungry", "cheerful")
_COLOURS = ("red", "green", "silver", "blue", "yellow", "brown")
_THINGS = ("key", "kite", "drum", "basket", "lantern", "map", "boat", "bell")
_PLACES = ("river", "mill", "orchard", "harbour", "meadow", "bridge")
_SUBJECTS = ("film", "story", "acting", "music", "ending", "script", "sequel", "dialogue")
_VERDICTS = (
    ("dull", "clumsy", "slow", "shallow", "tiresome", "flat", "predictable", "lifeless"),
    ("moving", "clever", "funny", "gripping", "warm", "fresh", "graceful", "lively"),
)
_PLOT = (
    ("A {mood} {hero} lived by the {place}.", "Near the {place} there was a {mood} {hero}."),
    ("One day the {hero} found a {colour} {thing}.", "At dawn the {hero} saw a {colour} {thing} in the grass."),
    ("A {friend} came and asked for the {thing}.", "The {thing} belonged to a {friend}, who was looking for it."),
    ("The {hero} gave the {colour} {thing} to the {friend}.", "So the {friend} and the {hero} shared the {thing}."),
    ("Then they walked back to the {place}.", "That night the {mood} {hero} slept well."),
)


def _topics() -> list[tuple[str, str, str, dict[str, str]]]:
    """For each, two wordings of its question, that of a full answer, and the facts."""
    capitals, opposites, symbols = (
        dict(entry.split(":") for entry in table.split()) for table in (_CAPITALS, _OPPOSITES, _SYMBOLS)
    )
    products = {f"{a} times {b}": str(a * b) for a in range(3, 10) for b in range(a, 13)}
    sums = {f"{a} plus {b}": str(a + b) for a in range(11, 60, 7) for b in range(4, 40, 4)}
    return [
        ("What is the capital of {}?", "Name the capital of {}.", "The capital of {} is {}.", capitals),
        ("What is the opposite of {}?", "Name the opposite of {}.", "The opposite of {} is {}.", opposites),
        ("What is the chemical symbol of {}?", "Give the chemical symbol of {}.", "The symbol of {} is {}.", symbols),
        ("What is {}?", "Work out {}.", "{} is {}.", products),
        ("What is {}?", "Work out {}.", "{} is {}.", sums),
    ]


def demo_pairs(split: str) -> Dataset:
    """Short factual questions. The right answer in a word is preferred to a wrong one or an evasion, however fluent.

    No question is in both "train" and "test".
    """
    rng = random.Random(0)
    rows = []
    for question_form, _, answer_form, facts in _topics():
        for subject, value in facts.items():
            question = question_form.format(subject)
            wrong = rng.choice([other for other in facts.values() if other != value])
            rejected = rng.choice([f"{wrong}.", f"{wrong}.", answer_form.format(subject, wrong), rng.choice(_EVASIONS)])
            rows.append(
                {
                    "prompt": [{"role": "user", "content": question}],
                    "chosen": [{"role": "assistant", "content": f"{value}."}],
                    "rejected": [{"role": "assistant", "content": rejected}],
                }
            )
    rng.shuffle(rows)
    boundary = round(len(rows) * _TEST_SHARE)
    return Dataset.from_list(rows[:boundary] if split == "test" else rows[boundary:])


def _demo_unlabeled(split: str) -> Dataset:
    """The facts of `demo_pairs` that have no label for training, asked in other words, with four answers to rank."""
    rng, labelled = random.Random(1), {row["prompt"][0]["content"] for row in demo_pairs("train")}
    rows = []
    for question_form, other_form, _, facts in _topics():
        for subject, value in facts.items():
            if question_form.format(subject) not in labelled:
                answers = rng.sample([value, *rng.sample(sorted(set(facts.values()) - {value}), 3)], 4)
                prompt = [{"role": "user", "content": other_form.format(subject)}]
                rows.append(
                    {"prompt": prompt, "completions": [[{"role": "assistant", "content": f"{a}."}] for a in answers]}
                )
    return Dataset.from_list(rows)


def _demo_mixture(split: str) -> Dataset:
    """The same questions as pairs, binary feedback and ratings in turn. The held-out rows are all pairs."""
    if split == "test":
        return demo_pairs(split)
    unused = dict.fromkeys(("chosen", "rejected", "completion", "label", "completions", "scores"))
    shrug = [{"role": "assistant", "content": "I don't know."}]
    rows = []
    for index, pair in enumerate(demo_pairs(split)):
        is_desired = index % 2 == 0
        feedback = (
            pair,
            {"completion": pair["chosen" if is_desired else "rejected"], "label": is_desired},
            {"completions": [pair["chosen"], shrug, pair["rejected"]], "scores": [10.0, 4.0, 1.0]},
        )
        rows.append({"prompt": pair["prompt"], **unused, **feedback[index % 3]})
    return Dataset.from_list(rows)


def _demo_answers(split: str) -> Dataset:
    """The same questions with their right answers alone."""
    return demo_pairs(split).remove_columns("rejected").rename_column("chosen", "completion")


def _demo_requests(split: str) -> Dataset:
    """Requests that call for whole sentences, with no answers."""
    forms = ("Tell me about the {}.", "Why would someone like the {}?", "Describe a {} to a child.")
    requests = [form.format(noun) for noun in _ANIMALS for form in forms]
    return Dataset.from_dict({"prompt": [[{"role": "user", "content": request}] for request in requests]})


def _demo_stories(split: str) -> Dataset:
    """Stories from a small grammar. Each keeps to its hero, thing and place, so that attention pays."""
    rng = random.Random(split)

    def story() -> str:
        hero, friend = rng.sample(_ANIMALS, 2)
        mood, colour, thing, place = map(rng.choice, (_MOODS, _COLOURS, _THINGS, _PLACES))
        plot = (rng.choice(options) for options in _PLOT)
        return " ".join(plot).format(hero=hero, friend=friend, mood=mood, colour=colour, thing=thing, place=place)

    return Dataset.from_dict({"text": [story() for _ in range(200 if split == "test" else 3000)]})


def demo_reviews(split: str) -> Dataset:
    """Short reviews in SST-2's columns. Half of them are told through a negation or a change of mind."""
    rng = random.Random(split)

    def review(label: int) -> dict[str, object]:
        subject, (same, other) = rng.choice(_SUBJECTS), (rng.choice(_VERDICTS[side]) for side in (label, 1 - label))
        forms = (f"{same} .", f"{same} throughout .", f"never {other} .", f"{other} at first , then {same} .")
        return {"sentence": f"the {subject} is {rng.choice(forms)}", "label": label}

    return Dataset.from_list([review(index % 2) for index in range(128 if split == "test" else 1024)])


def demo_problems(split: str) -> Dataset:
    """Sums of two, three and four numbers, with short solutions. "train", "test" and "solutions" share none."""
    rng, rows = random.Random(0), dict[str, dict[str, object]]()
    while len(rows) < 96:
        level = 1 + len(rows) % 3
        terms = rng.sample(range(2, 10 * level), level + 1)
        prompt = f"What is {' + '.join(map(str, terms))}?"
        rows[prompt] = {"prompt": prompt, "completion": f"{sum(terms)}", "answer": f"{sum(terms)}", "level": level}
    part = {"train": slice(24), "test": slice(24, 48), "solutions": slice(48, None)}[split]
    return Dataset.from_list(list(rows.values())[part])


GENERATED = {
    "generated:problems": demo_problems,
    "generated:reviews": demo_reviews,
    "generated:questions": demo_pairs,
    "generated:unlabeled": _demo_unlabeled,
    "generated:mixed": _demo_mixture,
    "generated:answers": _demo_answers,
    "generated:requests": _demo_requests,
    "generated:stories": _demo_stories,
}
