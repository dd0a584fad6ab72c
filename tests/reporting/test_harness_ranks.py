import json

import pytest
import yaml

from hf_optim.reporting.results import Evaluation
from tests import tiny
from tests.processes import launch_two_ranks
from tests.reporting import harness_ranks


def write_tasks(folder):
    """Each kind of request; one task has few-shot examples, and one has fewer rows than there are ranks."""
    (folder / "tasks").mkdir()
    choices = {"output_type": "multiple_choice", "doc_to_text": "prompt", "doc_to_target": 0, "metric": "acc"}
    choices["doc_to_choice"] = "{{[chosen, rejected]}}"
    tasks = {
        "choices": {**choices, "num_fewshot": 1, "fewshot_split": "test"},
        "one_row": choices,
        "texts": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "chosen"},
        "answers": {"output_type": "generate_until", "doc_to_text": "prompt", "doc_to_target": "chosen"},
    }
    tasks["texts"]["metric"] = "bits_per_byte"
    tasks["answers"] |= {"metric": "chrf", "generation_kwargs": {"until": ["\n"], "max_gen_toks": 4}}
    for name, task in tasks.items():
        file = folder / f"{name}.jsonl"
        tiny.pairs(1 if name == "one_row" else 7).to_json(file)
        task = {**task, "task": name, "dataset_path": "json", "test_split": "test"}
        task["dataset_kwargs"] = {"data_files": {"test": str(file)}, "cache_dir": str(folder / "datasets")}
        task["metric_list"] = [{"metric": task.pop("metric")}]
        (folder / "tasks" / f"{name}.yaml").write_text(yaml.safe_dump(task))


@pytest.mark.slow
def test_two_ranks_split_the_requests_of_one_process_and_get_its_figures(saved, tmp_path, monkeypatch):
    write_tasks(tmp_path)
    launch_two_ranks(harness_ranks.__name__, tmp_path, saved["pivot"])
    monkeypatch.setenv("LOCAL_RANK", "1")  # left behind by a scheduler, say
    requests = harness_ranks.measured(tmp_path, saved["pivot"], "alone")
    (first, first_again), (second, second_again) = (
        json.loads((tmp_path / f"requests_{rank}.json").read_text()) for rank in (0, 1)
    )
    assert sorted(first + second) == sorted(requests) and (len(first), len(second)) == (18, 12)
    assert first_again == second_again == []
    together, alone = (
        {result.dataset: result.after.value for result in Evaluation.load(tmp_path / f"{name}.json").results}
        for name in ("ranks", "alone")
    )
    assert list(together) == harness_ranks.TASKS and together == pytest.approx(alone, rel=1e-5)
