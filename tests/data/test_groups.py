import random

import pytest
from datasets import Dataset

from hf_optim.data.layouts import standardize
from tests.data.helpers import assistant, load, user


def flat(prompt, completion, score, **others):
    return {"prompt": prompt, "completion": completion, "score": score, **others}


def test_scattered_rows_are_grouped_in_order_of_first_appearance():
    generator = random.Random(0)
    rows = [flat(f"p{generator.randrange(1500)}", f"c{index}", index / 4, id=index) for index in range(3500)]
    expected = {}
    for row in rows:
        group = expected.setdefault(row["prompt"], {"prompt": row["prompt"], "completions": [], "scores": [], "id": []})
        for source, target in [("completion", "completions"), ("score", "scores"), ("id", "id")]:
            group[target].append(row[source])
    assert load("rows.jsonl", rows) == list(expected.values())
    assert list(standardize(Dataset.from_list(rows))) == list(expected.values())


def test_stream_groups_consecutive_rows():
    rows = [flat("p", "a", 1, id=1), flat("p", "b", 2, id=2), flat("q", "c", 3, id=3), flat("p", "d", 4, id=4)]
    for groups in (
        load("rows.jsonl", rows, streaming=True),
        list(standardize(Dataset.from_list(rows).to_iterable_dataset())),
    ):
        assert [group["completions"] for group in groups] == [["a", "b"], ["c"], ["d"]]
        assert groups[0] == {"prompt": "p", "completions": ["a", "b"], "scores": [1.0, 2.0], "id": [1, 2]}


@pytest.mark.parametrize("streaming", [False, True])
def test_template_settings_are_part_of_the_prompt(streaming):
    settings = [{"enable_thinking": True}, {"enable_thinking": True}, {}]
    rows = [flat([user("p")], "a", 1, chat_template_kwargs=kwargs, tools=[{"name": "look"}]) for kwargs in settings]
    rows[1]["completion"] = [assistant("b") | {"reasoning_content": "hm"}]
    first, second = load("rows.jsonl", rows, streaming=streaming)
    assert first["completions"] == [[assistant("a")], rows[1]["completion"]]
    assert [first["chat_template_kwargs"], second["chat_template_kwargs"]] == settings[1:]
    assert first["tools"] == second["tools"] == [{"name": "look"}]


def test_other_column_becomes_a_list_only_if_it_varies_within_a_group():
    rows = [flat("p", "a", 1, topic="x", note=1), flat("q", "b", 1, topic="y"), flat("p", "c", 2, topic="x", note="z")]
    assert [(row["topic"], row["note"]) for row in load("rows.jsonl", rows)] == [("x", [1, "z"]), ("y", [None])]


@pytest.mark.parametrize("streaming", [False, True])
def test_weights_of_a_group_must_agree(streaming):
    rows = [flat("p", "a", 1, weight=2), flat("p", "b", 2, weight=2)]
    assert load("rows.jsonl", rows, streaming=streaming)[0]["weight"] == 2.0
    with pytest.raises(ValueError, match=r"line 3: `weight` is 1\.0, but an earlier row"):
        load("rows.jsonl", [*rows, flat("p", "c", 3)], streaming=streaming)


@pytest.mark.parametrize("streaming", [False, True])
def test_two_rankings_of_a_prompt_are_not_joined(streaming):
    def ranked(*ranks):
        return load("rows.jsonl", [{"prompt": "p", "completion": "a", "rank": r} for r in ranks], streaming=streaming)

    assert len(ranked(2, 1, 1, 3)) == 1
    with pytest.raises(ValueError, match=r"line 3: .*`ranks`"):
        ranked(1, 2, 1, 2)
