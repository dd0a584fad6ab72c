import csv
import datetime
import gzip
import io
import json
import os
import tracemalloc
from pathlib import Path

import openpyxl
import pytest
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_optim.data import load_feedback
from hf_optim.data.errors import MAX_NESTING, MAX_ROW_CHARACTERS
from tests.data.helpers import assistant, load, user, write

ROWS = [
    {"prompt": 'Which "agent", in the café?\nBe brief.', "completion": "007", "label": True},
    {"prompt": "Sodium; its symbol?", "completion": "NA", "label": False},
    {"prompt": "[1, 2]", "completion": "null", "label": False},
    {"prompt": "2024-01-02", "completion": " 1.50", "label": True},
]
JSON_LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(separator=",", header=("prompt", "completion", "label"), labels=("false", "true"), rows=ROWS):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator="\n")
    writer.writerows([header, *([row["prompt"], row["completion"], labels[row["label"]]] for row in rows)])
    return text.getvalue()


FILES = {
    "clean.jsonl": JSON_LINES,
    "lines.json": JSON_LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "list.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "pandas.json": Dataset.from_list(ROWS).to_pandas().to_json(),
    "packed.jsonl.gz": gzip.compress(JSON_LINES.encode("utf-16"), mtime=0),
    "clean.csv": table(),
    "CLEAN.TSV": table("\t"),
    "packed.csv.gz": gzip.compress(table().encode(), mtime=0),
    "marked.csv": table().encode("utf-8-sig"),
    "unmarked.csv": table().encode("utf-16-le"),
    "windows.csv": table().replace("\n", "\r\n").encode("cp1252"),
    "mac.csv": table().replace("\n", "\r"),
    "semicolons.csv": "sep=;\n" + table(";", labels=("FALSE", "TRUE")),
    "headers.csv": table(header=(" Prompt", "COMPLETION ", "KTO tag"), labels=("no", "Yes ")),
    "title.csv": "Ratings, week 3, by prompt, all teams\n,,\n\n" + table(labels=("-1", "1")) + ",,\n\n",
    "joined.csv": table(rows=ROWS[:2], labels=("0", "1.0")) + table(rows=ROWS[2:]),
}


@pytest.mark.parametrize("name", FILES)
def test_every_spelling_gives_the_same_rows(name):
    assert load(name, FILES[name]) == ROWS
    assert list(load_feedback(name, streaming=True)) == ROWS


def test_any_text_survives():
    text = st.text(st.characters(codec="utf-8", exclude_characters="\r\0"), min_size=1, max_size=12)

    @settings(derandomize=True, database=None, deadline=None, max_examples=30)
    @given(text | st.sampled_from(['"', " ", "\n", "{}", "1e3"]), text, st.sampled_from(",;\t"))
    def check(prompt, completion, separator):
        rows = [{"prompt": prompt, "completion": completion, "label": True}]
        assert load("rows.csv", table(separator, rows=rows)) == load("rows.jsonl", rows) == rows

    check()


def test_parquet():
    Dataset.from_list(ROWS).to_parquet("rows.parquet")
    assert list(load_feedback("rows.parquet")) == list(load_feedback("rows.parquet", streaming=True)) == ROWS


def test_decimal_commas():
    rows = load("rows.csv", "prompt;completion;score;weight\np;1,5;1,250;0,5\np;b;-2;0,5\n")
    assert rows == [{"prompt": "p", "completions": ["1,5", "b"], "scores": [1.25, -2.0], "weight": 0.5}]


@pytest.mark.parametrize("number", ["1,250.5", "1.250,5", "1\u00a0250,5", " +1250.50 ", "1250\uff0e5", "1.2505E3"])
def test_number_with_one_reading(number):
    assert load("rows.tsv", f"prompt\tcompletion\tscore\np\ta\t{number}\n")[0]["scores"] == [1250.5]


def test_typed_table_with_spaces_after_commas():
    rows = load("rows.csv", 'prompt, chosen, rejected\np, "a, b", c\n')
    assert rows == [{"prompt": "p", "chosen": "a, b", "rejected": "c"}]


def test_mixed_table_with_lists_and_messages():
    text = io.StringIO()
    csv.writer(text).writerows(
        [
            ["prompt", "chosen", "rejected", "completions", "scores", "ref_chosen_logps", "id"],
            [json.dumps([user("p")]), str([assistant("a")]), "b", "", "", "-1.5", "01"],
            ["q", "", "", '["c", "d"]', "[2, 1]", "", "02"],
        ]
    )
    pair, scalar = load("rows.csv", text.getvalue())
    assert (pair["prompt"], pair["chosen"], pair["ref_chosen_logps"]) == ([user("p")], [assistant("a")], -1.5)
    assert (scalar["completions"], scalar["id"]) == ([[assistant("c")], [assistant("d")]], "02")


@pytest.mark.parametrize("prompt", ["Co słychać?", "Dobrý den", "Kdy? Večer", "Děkuji"])
def test_ambiguous_encoding_needs_the_option(prompt):
    content = f"prompt,chosen,rejected\n{prompt},a,b\n".encode("cp1250")
    with pytest.raises(ValueError, match=r"line 2: .*ambiguous.*`encoding`"):
        load("rows.csv", content)
    assert load("rows.csv", content, encoding="cp1250")[0]["prompt"] == prompt


HEADER = "prompt,completion,score\n"
BAD_FILES = {
    "empty.csv": ("", "has no rows"),
    "header.csv": (HEADER, "has no rows"),
    "empty.json": ("[]", "has no rows"),
    "unknown.csv": ("task,good,bad\na,b,c\n", r"line 2: .*\['task', 'good', 'bad'\]"),
    "twice.csv": ("prompt,chosen,Chosen\na,b,c\n", "line 1: .*same name"),
    "long.csv": (HEADER + '"a\nb",c,1\np,a,1,5\n', "line 4: the row has 4 cells"),
    "short.csv": (HEADER + "p,a\n", "line 2: the row has 2 cells"),
    "quote.csv": (HEADER + 'p,"a,1\np,b,2\n', "line 2: the quotes do not match"),
    "thousands.csv": (HEADER + 'p,a,"1,234"\n', r"line 2: .*1\.234 or 1234"),
    "marks.csv": ("prompt;completion;score\np;a;1.234\np;b;0,5\n", "line 3: .*one decimal mark"),
    "bytes.csv": ((HEADER + "é,è,1\n").encode() + b"p,\xff,2\n", "line 3: the text is not valid utf-8"),
    "cut.jsonl": (JSON_LINES[:-9], "line 4: .*not valid JSON"),
    "cut.json": (json.dumps(ROWS)[:-1], "line 1: .*closing ]"),
    "value.jsonl": (JSON_LINES + "3\n", "line 5: the row is 3"),
    "key.jsonl": ('{"label": true, "label": false}', "line 1: .*repeats a key"),
    "half.jsonl": ('{"prompt": "\\ud83d"}', "line 1: .*half of a character"),
    "deep.jsonl": ('{"a": ' + "[" * MAX_NESTING + "]" * MAX_NESTING + "}", "line 1: .*nested deeper"),
    "deeper.json": ("[" * 100_000, "line 1: .*nested deeper"),
    "cut.jsonl.gz": (gzip.compress(JSON_LINES.encode())[:-12], "damaged gzip"),
    "text.parquet": (JSON_LINES, "as Parquet"),
    "text.xlsx": (HEADER, "not a readable workbook"),
    "rows.pkl": ("", "no known ending"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_bad_file_is_refused_with_place_and_cause(name):
    content, message = BAD_FILES[name]
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        load(name, content)


@pytest.mark.parametrize(("name", "start"), [("rows.csv", HEADER + '"'), ("rows.jsonl", '\n{"prompt": "')])
def test_row_size_limit(name, start):
    with pytest.raises(ValueError, match="line 2: the row is longer than the limit"):
        load(name, start + "x" * (MAX_ROW_CHARACTERS + 1))


def test_rows_longer_than_a_read():
    rows = [row | {"completion": "é" * 300_000} for row in ROWS]
    assert load("rows.json", json.dumps(rows)) == load("rows.csv", table(rows=rows)) == rows


def test_rows_are_not_held_in_memory():
    def peak(count):
        write("rows.json", json.dumps([ROWS[0] | {"completion": "x" * 1000}] * count))
        tracemalloc.start()
        try:
            assert len(load_feedback("rows.json")) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(12_000) < 1.5 * peak(4000)


def test_edit_is_seen_even_with_the_same_size_and_time():
    before = load_feedback(write("rows.jsonl", JSON_LINES))
    stamp = Path("rows.jsonl").stat()
    os.utime(write("rows.jsonl", JSON_LINES.replace("007", "008")), ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    after = load_feedback("rows.jsonl")
    assert (before[0]["completion"], after[0]["completion"]) == ("007", "008")
    assert before._fingerprint != after._fingerprint


def test_workbook():
    workbook = openpyxl.Workbook()
    workbook.active.append(["Read me first"])
    sheet = workbook.create_sheet("Ratings")
    for cells in [["Week 3"], [], ["Prompt", "Completion", "Label"], ["a", 7, True], [], ["b", 7, 0], ["c", "NA", "y"]]:
        sheet.append(cells)
    sheet["B4"].number_format = "000"
    workbook.save("rows.xlsx")
    rows = [tuple(row.values()) for row in load_feedback("rows.xlsx")]
    assert rows == [("a", "007", True), ("b", "7", False), ("c", "NA", True)]

    sheet["B6"] = datetime.date(2024, 1, 2)
    workbook.save("rows.xlsx")
    with pytest.raises(ValueError, match=r"sheet 'Ratings', row 6: cell B6 .*Format the column as Text"):
        load_feedback("rows.xlsx")

    workbook.copy_worksheet(sheet)
    workbook.save("rows.xlsx")
    with pytest.raises(ValueError, match="feedback on the sheets"):
        load_feedback("rows.xlsx")
