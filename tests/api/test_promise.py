import inspect
import re

import pytest

from tests.api import surface
from tests.processes import ROOT

pytestmark = pytest.mark.xdist_group("api")


@pytest.fixture(scope="module")
def today():
    return surface.surface()


def test_nothing_that_was_promised_has_changed(today):
    lost = sorted(surface.promised() - today)
    assert not lost, "Programs written against a release rely on these. Restore them:\n" + "\n".join(lost)


def test_nothing_is_promised_by_accident(today):
    # A new loss or optimizer has its line in a list of cases, so its name is no accident.
    new = sorted(fact for fact in today - surface.promised() if not fact.startswith(("loss_type ", "optimizer ")))
    assert not new, "Make these private, or promise them with `python -m tests.api.surface`:\n" + "\n".join(new)


@pytest.mark.parametrize(
    ("later", "is_compatible"),
    [
        (lambda rows, size=1, *, seed=0: None, True),
        (lambda rows, size=1, order=None, *, seed=0, progress=True: None, True),
        (lambda data, size=1, *, seed=0: None, False),
        (lambda rows, order=None, size=1, *, seed=0: None, False),
        (lambda rows, *, size=1, seed=0: None, False),
        (lambda rows, size=2, *, seed=0: None, False),
        (lambda rows, size=1, *, model, seed=0: None, False),
        (lambda rows, size=1: None, False),
    ],
)
def test_only_a_break_loses_a_line(later, is_compatible):
    released = set(surface.signature_facts("f", lambda rows, size=1, *, seed=0: None))
    assert (released <= set(surface.signature_facts("f", later))) == is_compatible


def test_every_export_has_a_docstring_of_its_own():
    def is_documented(item):
        # A dataclass without one gets its signature.
        return item.__doc__ and not item.__doc__.startswith(f"{item.__name__}(")

    missing = [path for path, item in surface.exports() if not is_documented(item)]
    for path, cls in surface.exports():
        members = surface.declared_members(cls) if inspect.isclass(cls) else []
        overrides = {name for base in getattr(cls, "__mro__", []) if not surface.is_ours(base) for name in vars(base)}
        missing += [
            f"{path}.{name}"
            for name, _, _ in members
            if name not in {*overrides, "__call__"} and not inspect.getdoc(getattr(cls, name))
        ]
    assert not missing


def test_every_export_is_in_the_reference():
    pages = "".join(page.read_text() for page in ROOT.glob("docs/reference/*.md"))
    listed = set(re.findall(r"^::: (\S+)", pages, re.MULTILINE))
    shown = {item for path, item in surface.exports() if {path, path.rpartition(".")[0]} & listed}
    assert [path for path, item in surface.exports() if item not in shown] == []
