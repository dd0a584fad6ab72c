import shutil

import pytest
from datasets import Dataset

from tests import tiny


def test_scores_replace_other_data_only_when_asked(hf_optim, config, tmp_path):
    folder = tmp_path / "scored"
    command = "score", "--config", config(), "--output_dataset", folder
    tiny.pairs(3).to_parquet(folder / "train.parquet")
    with pytest.raises(SystemExit, match=r"train\.parquet.*output_dataset.*overwrite_output_dir"):
        hf_optim(*command)
    hf_optim(*command, "--overwrite_output_dir")
    hf_optim(*command)
    (folder / "_owner.json").unlink(missing_ok=True)  # the files themselves say whose they are
    hf_optim(*command)
    tiny.pairs(2).to_json(tmp_path / "other.jsonl")
    with pytest.raises(SystemExit, match="dataset_name"):
        hf_optim(*command, "--dataset_name", tmp_path / "other.jsonl")
    assert len(Dataset.from_parquet(str(folder / "train.parquet"), cache_dir=tmp_path / "hf")) == 8
    hf_optim(*command, "--dataset_name", tmp_path / "other.jsonl", "--overwrite_output_dir")
    assert [file.name for file in folder.glob("*.parquet")] == ["train.parquet"]


def test_stored_scores_do_not_pass_for_those_of_a_source_with_another_template(hf_optim, config, saved, tmp_path):
    source = shutil.copytree(saved["qwen"], tmp_path / "source")
    file = config(source_models=[str(source)])
    hf_optim("score", "--config", file, "--output_dataset", tmp_path / "scored")
    (source / "chat_template.jinja").write_text("the cat " + tiny.TEMPLATE)
    with pytest.raises(SystemExit, match="chat template"):
        hf_optim("infifpo", "--config", file, "--dataset_name", tmp_path / "scored")
