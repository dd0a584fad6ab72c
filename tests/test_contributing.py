"""The two examples of CONTRIBUTING.md, put where the page says, pass the shared tests."""

import re
import sys
from importlib import import_module

import pytest
import torch

from hf_optim.losses import dpo
from hf_optim.optim.names import optimizers
from tests.losses import cases as loss_cases
from tests.losses import test_contract as losses
from tests.optim import cases as optimizer_cases
from tests.optim import test_contract as loops
from tests.optim import test_in_trainers as trainers
from tests.processes import ROOT

PAGE = (ROOT / "CONTRIBUTING.md").read_text()


@pytest.fixture
def add_example(tmp_path, monkeypatch):
    """A function that adds the page's file to a package, and returns the line for that package's list of cases."""
    added = []

    def add(package, cases):
        pattern = rf"`hf_optim/{package}/(\w+)\.py`:\s+```python\n(.*?)```.*?```\w+\n(.*?),?\n```"
        name, source, line = re.search(pattern, PAGE, re.DOTALL).groups()
        (tmp_path / "new").mkdir()
        (tmp_path / "new" / f"{name}.py").write_text(source)
        module = import_module(f"hf_optim.{package}")
        monkeypatch.setattr(module, "__path__", [*module.__path__, str(tmp_path / "new")])
        added.append(f"{module.__name__}.{name}")
        optimizers.cache_clear()
        return eval(line[line.index("Case(") :], vars(cases))

    yield add
    sys.modules.pop(added[0], None)
    optimizers.cache_clear()


def test_the_new_loss(saved, tmp_path, request):
    source, line = re.search(r"losses/dpo.py`:\s+```python\n(.*?)```.*?```python\n(.*?)```", PAGE, re.DOTALL).groups()
    case = eval(line, vars(loss_cases))
    exec(source, dict(vars(dpo)))
    request.addfinalizer(lambda: dpo.LOSSES.pop(case.name))
    losses.test_it_gives_each_row_its_formulas_value(case, 0.1)
    losses.test_it_corrects_a_wrong_margin(case)
    losses.test_huge_log_ratios_stay_finite(case)
    losses.test_infifpo_takes_it_by_name(case, saved, tmp_path)


def test_the_new_optimizer(add_example, saved, tmp_path):
    case = add_example("optim", optimizer_cases)
    ours, theirs = optimizer_cases.Bowl(), optimizer_cases.Bowl()
    torch.testing.assert_close(
        optimizer_cases.run(ours, case.build(ours), range(5)),
        optimizer_cases.run(theirs, torch.optim.Adamax(theirs.parameters(), lr=1e-2), range(5)),
    )
    loops.test_updates_far_below_the_spacing_of_half_precision_add_up(case, torch.bfloat16)
    loops.test_a_resumed_run_equals_the_unbroken_one_bit_for_bit(case, torch.bfloat16)
    trainers.test_our_trainers_take_it_by_name_and_the_card_says_so(case, saved, tmp_path)
