"""Prompts and text, which are read without a layout."""

import pytest

from hf_optim.data.errors import MissingColumnError
from hf_optim.data.load import load_rows
from hf_optim.data.templates import Template
from tests.data.helpers import write


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("Week 3\nProblem,ANSWER,Level\n1 + 1,2,easy\n", [{"problem": "1 + 1", "answer": "2", "level": "easy"}]),
        ('prompt\nA bird, any; or two\n"A, b"\n', [{"prompt": "A bird, any; or two"}, {"prompt": "A, b"}]),
        ('id, Text\n1,"a, b"\n2, c\n', [{"id": "1", "text": "a, b"}, {"id": "2", "text": "c"}]),
        ('"id","text"\n1, c\n', [{"id": "1", "text": " c"}]),
    ],
    ids=["case", "one column", "typed", "quoted"],
)
def test_tables_as_people_write_them(content, expected):
    assert list(load_rows(write("rows.csv", content))) == expected


def test_a_mapping_and_a_template_take_the_spelling_of_the_file():
    write("rows.csv", "Question,Label\nWhy?,1\n")
    assert load_rows("rows.csv", columns={"prompt": "Question"})[0]["prompt"] == "Why?"
    rows = Template("Q: {Question}", ("no", "yes")).apply(load_rows("rows.csv"), "train")
    assert rows[0] == {"prompt": "Q: Why?", "choices": ["no", "yes"], "label": 1}
    with pytest.raises(MissingColumnError, match=r"names \['note'\]"):
        load_rows("rows.csv", columns={"note": None})
