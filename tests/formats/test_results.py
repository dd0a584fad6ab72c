"""Files that we only write. A script that read an earlier release's finds the same keys, with the same types."""

import json

import pytest

from hf_optim.tasks.image_files import mark_of
from tests.formats import FIXTURES, runs


def types_in(value, path=()):
    if isinstance(value, dict):
        return {entry for key, item in value.items() for entry in types_in(item, (*path, key))}
    if isinstance(value, list):
        return {entry for item in value for entry in types_in(item, (*path, "[]"))}
    return {(path, type(value))}


@pytest.mark.parametrize(
    ("run", "name"),
    [
        (runs.ranking, "ranking_v1"),
        (runs.example_order, "example_order_v1"),
        (runs.cooling_comparison, "cooling_comparison_v1"),
    ],
)
def test_todays_file_has_the_keys_and_types_of_the_fixture(run, name, hf_optim):
    file = run(hf_optim)
    now, then = (json.loads(path.read_text()) for path in (file, FIXTURES / name / file.name))
    assert types_in(now) == types_in(then) and now["format_version"] == then["format_version"]


def test_a_restored_image_names_its_run():
    assert mark_of(FIXTURES / "restored_image_v1" / "photo_denoise.png") == f"hf_optim restore_image 1:{'0' * 32}"
