import json

import pytest


@pytest.fixture
def inspect(hf_optim, saved, tmp_path):
    def run(rows, *flags):
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return hf_optim("inspect", tmp_path / "rows.jsonl", "--model_name_or_path", saved["pivot"], *flags)

    return run


def test_counts_and_the_rendered_row(inspect):
    liked = {"prompt": "the cat", "completion": " sees", "label": True}
    rows = [
        {"prompt": "the", "chosen": " cat and the dog and the cat", "rejected": " dog"},
        *[liked] * 3,
        {**liked, "label": False},
        {"prompt": "the cat " * 9, "completions": ["a", "a"], "scores": [2, 7]},
    ]
    printed = inspect(rows, "--max_length", 7)
    for expected in (
        "6 (plain text): 1 pairwise, 4 binary, 1 scalar",
        "3 desired (75%), 1 undesired; class weights 1 and 3",
        "2 to 7; 0 prompts",
        "2 rows repeat an earlier one, 1 judge the same texts differently, 1 hold one completion twice",
        "Truncated    1 of 6 rows at 7 tokens (first: row 0)",
        "Dropped      1 of 6 rows at 7 tokens (first: row 5)",
        "⟦ cat and the⟧ dog and the cat</s>",
        "⟦ dog</s>⟧",
    ):
        assert expected in printed


def test_control_characters_stay_text_and_samples_say_so(inspect):
    printed = inspect([{"prompt": "a\x1b[2J", "completion": "b", "label": 1}] * 4, "--sample", 2)
    assert "\x1b" not in printed and "a\\x1b[2J" in printed and "of 2 sampled rows" in printed


def test_a_row_that_does_not_exist(inspect):
    with pytest.raises(SystemExit, match="from 0 to 0"):
        inspect([{"prompt": "a", "completion": "b", "label": 1}], "--row", 3)


def test_a_demos_data(hf_optim, saved):
    assert "48 pairwise, 47 binary" in hf_optim("inspect", "generated:mixed", "--model_name_or_path", saved["pivot"])
    with pytest.raises(SystemExit, match="do not apply"):
        hf_optim("inspect", "generated:mixed", "--dataset_split", "test")
