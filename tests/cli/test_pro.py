import json

from huggingface_hub import ModelCard

from hf_optim.scripts.arguments import column_mapping
from tests import tiny
from tests.processes import demo


def test_the_default_run_mixes_three_kinds_and_leaves_a_card_with_curves(hf_optim, saved, tmp_path):
    flags = "--model_name_or_path", saved["pivot"], "--output_dir", tmp_path / "out", "--max_steps", 2
    assert "Held-out preference accuracy" in hf_optim("pro", *demo("pro"), *flags, "--alpha", '{"scalar": 4}')
    card = ModelCard.load(tmp_path / "out" / "README.md")
    for expected in ("pairwise and binary and scalar", "| alpha, scalar | 4 |", "![Training curves](report.png)"):
        assert expected in card.text
    assert (tmp_path / "out" / "report.png").read_bytes().startswith(b"\x89PNG")


def test_a_spreadsheets_thumbs(hf_optim, saved, tmp_path):
    lines = [f"{r['prompt']};{r['completion']};{'yes' if r['label'] else 'NO'}" for r in tiny.thumbs([True, False] * 5)]
    (tmp_path / "thumbs.csv").write_text("\r\n".join(["Ask;Completion;Label", *lines]), encoding="utf-16")
    printed = hf_optim(
        *("pro", "--model_name_or_path", saved["pivot"], "--dataset_name", tmp_path / "thumbs.csv"),
        *("--dataset_columns", "prompt=Ask", "--test_split_size", 0.2, "--output_dir", tmp_path / "out"),
    )
    record = json.loads((tmp_path / "out" / "hf_optim_run.json").read_text())
    assert (record["train_rows"], record["results"]["eval"]["rows"], list(record["details"]["alpha"])) == (
        8,
        2,
        ["binary"],
    )
    assert "have their label's sign" in printed


def test_a_flag_can_set_a_column_aside():
    assert column_mapping(["prompt=a=b", "rank=None"]) == {"prompt": "a=b", "rank": None}
