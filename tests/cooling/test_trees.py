import json
import re
import shutil

import numpy as np
import pytest
from huggingface_hub import ModelCard, constants
from sklearn.tree import DecisionTreeRegressor

from hf_optim.cooling import (
    FixedSetpoints,
    Guideline36,
    ReducedOrderPlant,
    TreePolicy,
    Workload,
    distill,
    distilling,
    generate_workload,
    simulate,
)
from hf_optim.cooling.distilling import Fit
from hf_optim.cooling.layout import LOADS, Layout
from hf_optim.cooling.trees import Score, features
from tests.cli.hub import serve
from tests.formats import FIXTURES

FIXTURE = FIXTURES / "cooling_trees_v1"
WORKLOAD = generate_workload(2, seed=1)
SHORT = Workload(WORKLOAD.loads[:200], WORKLOAD.wet_bulb[:200])
# One cabinet: temperatures, loads, supply and cold water; then its tower.
OBSERVATION = np.array([44, 48.04, 40, 50, 120, 30, 28, 15, 9, 15, 21, 8, 48.04, 120, 66.7], dtype=np.float32)


class Switch(FixedSetpoints):
    """24 °C for a cabinet with a load above 100 kW, and else 32."""

    def act(self, observation):
        self.highest = self._layout.split_observation(observation)[0][..., LOADS].max(-1)
        return super().act(observation)

    def _supply(self, blades):
        return np.where(self.highest > 100.05, 24.0, 32.0)


class Thermostat(FixedSetpoints):
    def _supply(self, blades):
        return np.clip(28 - 0.7 * (blades.max(-1) - 46), 20, 40)


def quickly(controller, **changes):
    return distill(controller, **{"workload": WORKLOAD, "rounds": 1, "steps": 400, "progress": False, **changes})


def fixture():
    return TreePolicy.from_pretrained(FIXTURE)


@pytest.fixture(scope="module")
def tree():
    return quickly(Thermostat(valves="proportional"), rounds=1, steps=2400)


def test_a_known_rule_is_recovered_in_its_units():
    found = quickly(Switch(pressure=30, tower_offset=7), steps=4000)
    assert found.rules() == (
        "Supply setpoint:\n  if the cabinet's highest load is at most 100 kW: 32 °C\n  else: 24 °C\n\n"
        "Pump pressure:\n  30 psi\n\nValve opening:\n  33.33 %\n\nTower setpoint above the wet bulb:\n  7 K"
    )
    assert found.fidelity.r2 == {"supply": 1, "pressure": 1, "valves": 1, "tower_offset": 1}


def test_trees_match_their_teacher_in_closed_loop_on_another_site(tree):
    other = generate_workload(7, seed=2)
    workload = Workload(other.loads[:300], other.wet_bulb[:300])
    ours, theirs = (simulate(each, workload) for each in (tree, Thermostat(valves="proportional")))
    assert tree.depth == 8
    assert ours.power == pytest.approx(theirs.power, rel=0.01)
    assert np.abs(ours.readings.blades - theirs.readings.blades).mean() < 0.2
    assert min(tree.fidelity.r2.values()) > 0.98
    assert tree.fidelity.trees.power == pytest.approx(tree.fidelity.teacher.power, rel=0.01)


def test_a_tree_predicts_what_scikit_learn_does():
    rng = np.random.default_rng(0)
    table, unseen = rng.integers(-30, 30, (2, 500, 8)) / 10
    values = 30 + table[:, 0] * table[:, 3] + rng.normal(0, 0.1, 500)
    peer = DecisionTreeRegressor(max_depth=5, min_samples_leaf=5, random_state=3).fit(np.rint(10 * table), values)
    ours = Fit("supply", table, values, max_depth=5, levels=None, seed=3).tree()
    np.testing.assert_allclose(ours.predict(unseen), peer.predict(np.rint(10 * unseen)), atol=0.005)
    assert [ours.decide(row).value for row in unseen] == ours.predict(unseen).tolist()


def test_caution_moves_uncertain_leaves_to_the_colder_side():
    table = np.repeat([[0.0], [1.0]], 10, axis=0) * np.ones(8)
    values = np.array([26.0] * 10 + [31, 35] * 5)
    for setpoint, leaves in (("supply", [26, 32]), ("pressure", [26, 34])):
        tree = Fit(setpoint, table, values, max_depth=1, levels=None, seed=0).tree(caution=0.5)
        assert tree.predict(table[[0, -1]]).tolist() == leaves


def test_selection_pays_up_to_two_percent_for_the_limit():
    ranked = [Score(101, 0.01), Score(101.9, 0.0), Score(100, 0.02), Score(102.5, 0.0), Score(90, 0.0)]
    assert sorted(ranked[2:] + ranked[:2], key=lambda score: distilling._distance(score, Score(100, 0.01))) == ranked


def test_decision_trees_choose_among_levels():
    found = quickly(Thermostat(pressure=31), levels=11, steps=1200)
    controls = simulate(found, SHORT).controls
    assert {26, 28, 30} <= set(controls.supply.round(3).ravel()) <= set(range(20, 41, 2))
    np.testing.assert_allclose(controls.pressure, 31.5)
    assert 0.7 < found.fidelity.r2["supply"] < 0.99


def test_fidelity_comes_from_the_end_which_is_never_fitted():
    loads = np.where(np.arange(1000) < 850, 60.0, 101.0)[:, None, None] * np.ones((1, 3))
    found = quickly(Switch(), workload=Workload(loads, np.full(1000, 8.0)))
    assert "24 °C" not in found.rules()
    assert found.fidelity.r2["supply"] == 0
    assert found.fidelity.trees.share_over_limit > 0.9
    assert found.fidelity.teacher.share_over_limit == 0


def test_later_rounds_label_the_states_that_the_trees_reach(monkeypatch):
    seen, samples = [], distilling._samples
    monkeypatch.setattr(distilling, "_samples", lambda *given: seen.append(given[1]) or samples(*given))
    teacher = Switch()
    quickly(teacher, rounds=2, levels=2, steps=100)
    own, relabelled = seen[-1]
    np.testing.assert_array_equal(relabelled.labels, teacher.act(relabelled.observations))
    # Only the trees, whose levels are 20 and 40 °C, take the water outside the teacher's 24 to 32.
    reach = [np.abs(run.observations[:, 6] - 28).max() for run in (own, relabelled)]
    assert reach[0] < 4.1 < 7 < reach[1]


def test_the_round_closest_in_closed_loop_is_returned(monkeypatch):
    pressures, fit = iter([36.0, 30.5, 26.0]), distilling.Fit

    def spoiled(name, table, values, **options):
        return fit(name, table, np.full_like(values, next(pressures)) if name == "pressure" else values, **options)

    monkeypatch.setattr(distilling, "Fit", spoiled)
    assert "30.5 psi" in quickly(FixedSetpoints(pressure=30), rounds=3, steps=50).rules()


def test_the_seed_decides_and_the_default_workload_fits_the_plant():
    options = {"workload": None, "plant": ReducedOrderPlant(1, 2), "steps": 100}
    first, again, other = (quickly(Guideline36(valves="proportional"), seed=n, **options).rules() for n in (0, 0, 1))
    assert first == again != other


def test_features_of_a_worked_observation():
    tables = features(Layout(1, 1), OBSERVATION)
    assert tables["supply"].tolist() == [[48, 44, 120, 200, 28, 15, 8, 66.7]]
    assert tables["valves"][0, 1].tolist() == [60, 120, 48, 4, 48, 44, 120, 200, 28]
    assert tables["tower_offset"].tolist() == [[48, 120, 66.7, 8, 21]]


def test_the_first_format_opens_and_gives_its_path():
    policy = fixture()
    controls = Layout(1, 1).decode(policy.act(OBSERVATION))
    np.testing.assert_allclose(np.concatenate([c.ravel() for c in controls]), [27, 26, 0.25, 0.5, 0.25, 9], rtol=1e-6)
    path = policy.decision_path(OBSERVATION)
    assert str(path["supply"]) == (
        "supply setpoint 27 °C, because the cabinet's hottest group (48 °C) is above 45 °C but at most 48 °C"
    )
    assert str(path["pressure"]) == "pump pressure 26 psi, whatever the readings"
    assert [path[f"valve_{group}"].value for group in range(3)] == [30, 60, 30]
    assert "else: 22 to 27 °C, by 2 rules" in policy.rules(max_depth=1)
    assert policy.fidelity.teacher.power == 30


def test_a_batch_gives_what_its_rows_do(tree):
    day = simulate(tree, SHORT)
    np.testing.assert_array_equal(tree.act(day.observations.reshape(4, 50, -1)), day.actions.reshape(4, 50, -1))
    assert tree.decision_path(day.observations[70], cabinet=1)["supply"].value == pytest.approx(
        day.controls.supply[70, 1]
    )


def test_saving_over_other_trees_keeps_actions_and_renews_the_card(tree, tmp_path, caplog):
    fixture().save_pretrained(tmp_path)
    day = simulate(tree, SHORT)
    with pytest.raises(ValueError, match="overwrite_output_dir"):
        tree.save_pretrained(tmp_path)
    tree.save_pretrained(tmp_path, overwrite_output_dir=True)
    loaded = TreePolicy.from_pretrained(tmp_path)
    np.testing.assert_array_equal(loaded.act(day.observations), day.actions)
    assert (loaded.rules(), loaded.fidelity) == (tree.rules(), tree.fidelity)
    card = ModelCard.load(tmp_path / "README.md")
    assert card.data.library_name == "hf_optim"
    assert f"| Trees | {tree.fidelity.trees.power:.2f} |" in card.text
    assert not caplog.records


def test_a_push_uploads_the_trees_and_a_card_but_no_token(monkeypatch, tmp_path):
    with serve() as hub:
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        fixture().push_to_hub("someone/trees", token="hf_secret")
    uploads = dict(hub.uploads)
    assert set(uploads) == {"README.md", "tree_policy.json"}
    assert json.loads(uploads["tree_policy.json"]) == json.loads((FIXTURE / "tree_policy.json").read_text())
    assert b"if the cabinet's hottest group is at most 45" in uploads["README.md"]
    assert not any(b"hf_secret" in content for content in uploads.values())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 1', '"format_version": 2', "format is 2.*Upgrade"),
        ('"cabinet_hottest"', '"fan_power"', "damaged.*cannot ask"),
        ('"pressure": 26.0', '"pressure": NaN', "damaged.*leaf"),
        ('"pressure": 26.0', '"pressure": 260', "damaged.*leaf"),
        ('"cabinets": 1', '"cabinets": 0', "damaged.*cabinets"),
        ('"else"', '"other"', "damaged.*else"),
        ("}", "", "damaged"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, old, new, message):
    file = shutil.copytree(FIXTURE, tmp_path / "trees") / "tree_policy.json"
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(ValueError, match=message):
        TreePolicy.from_pretrained(file.parent)


@pytest.mark.parametrize(
    "bad", [{"max_depth": 0}, {"levels": 1}, {"rounds": 0}, {"steps": 1.5}, {"seed": -1}, {"plant": "x"}]
)
def test_a_bad_option_is_named(bad):
    with pytest.raises((ValueError, TypeError), match=f"`{next(iter(bad))}`"):
        quickly(FixedSetpoints(), **bad)


def test_other_bad_input(tmp_path):
    with pytest.raises(TypeError, match=re.escape("reset(layout)")):
        distill(print)
    with pytest.raises(ValueError, match="too few"):
        quickly(FixedSetpoints(), workload=Workload(SHORT.loads[:5], SHORT.wet_bulb[:5]))
    with pytest.raises(FileNotFoundError, match="save_pretrained"):
        TreePolicy.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match="not finite"):
        fixture().act(OBSERVATION * np.nan)
    with pytest.raises(ValueError, match="one observation"):
        fixture().decision_path(OBSERVATION[None])
    with pytest.raises(ValueError, match="`cabinet`"):
        fixture().decision_path(OBSERVATION, cabinet=1)
