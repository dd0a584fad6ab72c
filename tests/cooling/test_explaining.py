import random
import re

import pytest
import torch

from hf_optim.cooling import FixedSetpoints, TreePolicy, Workload, explain, generate_workload, simulate
from hf_optim.cooling.explanations import is_grounded, numbers_in, sentences
from tests import tiny
from tests.formats import FIXTURES

AGENTS = ["control", "sensor", "maintenance", "display"]
KNOWN = numbers_in(["Group 1 of cabinet 2 is at 47.2 °C, 2.8 K under 50 °C.", "-3.0 °C, 14.4 kW, 27.5 psi, 40.0 %."])
TOKENIZER = tiny.tokenizer()


def workload(cabinets=2):
    whole = generate_workload(cabinets)
    return Workload(whole.loads[:300], whole.wet_bulb[:300])


@pytest.fixture(scope="module")
def tree():
    return TreePolicy.from_pretrained(FIXTURES / "cooling_trees_v1")


@pytest.fixture(scope="module")
def day(tree):
    return simulate(tree, workload())


@pytest.fixture(scope="module")
def steady():
    """Cabinet 1's last group is far too hot."""
    loads = [[[60, 60, 60], [60, 60, 150]]] * 300
    return simulate(FixedSetpoints(supply=20, pressure=38, tower_offset=15), Workload(loads, [10] * 300))


def scripted(*answers):
    model, left = tiny.model(max_position_embeddings=8192), iter(answers)
    model.prompts = []

    def generate(input_ids, max_new_tokens, **options):
        model.prompts.append(TOKENIZER.decode(input_ids[0]))
        answer = TOKENIZER(next(left), add_special_tokens=False)["input_ids"][:max_new_tokens]
        return torch.tensor([input_ids[0].tolist() + answer])

    model.generate = generate
    return {"model": model, "processing_class": TOKENIZER}


@pytest.mark.parametrize(
    "sentence",
    [
        "All is well, and no CDU needs attention.",
        "Group 1 is at 47.2°C (2.8 K under 50.0 degrees Celsius).",
        "In Cabinet 2, pumps draw 14.40 kilowatts at 27.5 psi.",
        "The valve is 40 percent open, and it\u2019s −3 °C outside.",
        "Someone often listens for the tone.",
    ],
)
def test_a_sentence_of_facts_passes(sentence):
    assert is_grounded(sentence, KNOWN)


@pytest.mark.parametrize(
    "claim",
    [
        *("47.3 °C", "47 °C", "147.2 °C", "7.2 °C", "47.25 °C", "47,2 °C", "1,050 °C", ".50 °C", "4 7.2 °C"),
        *("3 °C", "-47.2 °C", "\u201347.2 °C", "minus 47.2 °C", "45-50 °C", "50e1 °C", "50^2", "1/2", "2:50"),
        *("47.2 kW", "47.2 °F", "47.2 degrees Fahrenheit", "14.4 kWh", "14.4 MW", "2.8k", "2 hours", "47.2", "2nd"),
        *("cabinet 1", "group 2", "group 1 kW", "cabinet 2.8", "x50 °C", "50 °C2"),
        *("forty-seven", "Fifty", "fortytwo", "twelve", "a hundred", "thousands", "a dozen", "the nineties"),
        *("half", "twice", "doubled", "tenfold", "a third", "the twentieth", "a couple", "subzero", "an hour"),
        *("XLII", "iii", "½", "50² °C", "\uff15\uff10 °C", "\u0665\u0660", "五十", "fif\u200bty", "\x1b[8m"),
    ],
)
def test_any_other_number_is_stopped(claim):
    assert not is_grounded(f"It is {claim} now.", KNOWN)


@pytest.mark.parametrize(
    "sentence",
    ["In cabinet 2 blades failed.", "Group 1 °F is bad.", "50 degrees in Fahrenheit", "14.4 kW-hours", "It is -"],
)
def test_a_known_number_cannot_change_its_meaning(sentence):
    assert not is_grounded(sentence, KNOWN)


def test_random_text_never_passes_with_other_digits():
    rng = random.Random(0)
    pieces = ["47.2", "50", "2", "8", "0", ".", ",", " ", " ", "-", "e", " °C", " K", "cabinet ", "*", "\n"]
    texts = ("".join(rng.choices(pieces, k=rng.randint(2, 6))) for _ in range(3000))
    shown = [sentence for text in texts for sentence in sentences(text) if is_grounded(sentence, KNOWN)]
    assert {float(number) for number in re.findall(r"-?\d+(?:\.\d+)?", " | ".join(shown))} - {2.8} == {47.2, 50, 2}


def test_sentences_lose_their_markup_before_the_check():
    assert sentences("Step two:\n1. It is **4**7.2 °C. Good!\n\n- Fine\n2.\n-3 °C") == [
        "It is 47.2 °C.",
        "Good!",
        "Fine",
        "-3 °C",
    ]


def test_the_facts_of_a_worked_step(steady):
    explanation = explain(steady, 299, model=None)
    hottest, supply = steady.readings.blades[299, 1, 2], steady.readings.supply[299, 1]
    assert explanation.cabinet == 1
    assert explanation.messages["control"].text == (
        "The controller held the supply setpoint at 20.0 °C. It held the pump pressure at 38.0 psi. It held the valve "
        "of group 2 at 33.3 %, for a load of 150.0 kW. It held the setpoint of tower 0 at 15.0 K above the wet bulb."
    )
    for fact in (
        f"[Plain facts:] Group 2 is the hottest in cabinet 1, at {hottest:.1f} °C.",
        "The tower returns water at 25.0 °C, and the wet bulb is 10.0 °C.",
        "and was over the limit for 60 minutes.",
        f"The supply water is {supply - 20:.1f} K warmer than its setpoint. The pump is at its highest pressure",
        f"Cabinet 1 is {hottest - 50:.1f} K over the limit of 50 °C.",
        "its pumps 11.0 kW.",
    ):
        assert fact in str(explanation)
    start = str(explain(steady, 0, cabinet=0, model=None))
    assert all(fact in start for fact in ("set the pump pressure to 38.0", "0.25 minutes", "never over", "K under"))


def test_changes_have_their_direction(day):
    changes = day.controls.supply[1:, 0] - day.controls.supply[:-1, 0]
    for step, verb in ((changes.argmax() + 1, "raised"), (changes.argmin() + 1, "lowered")):
        fact = f"The controller {verb} the supply setpoint to {day.controls.supply[step, 0]:.1f} °C."
        assert fact in explain(day, step, cabinet=0, model=None).facts


def test_every_fact_passes_the_guard_itself(day, tree):
    for step in range(0, 300, 13):
        explanation = explain(day, step, tree=tree, model=None)
        given = explanation.facts + explanation.decision_path
        assert all(is_grounded(sentence, numbers_in(given)) for sentence in given)


def test_the_path_says_whether_the_tree_was_in_control(day, steady, tree):
    path = explain(day, 40, tree=tree, cabinet=1, model=None).decision_path
    assert path[0].startswith(f"The tree gives supply setpoint {day.controls.supply[40, 1]:.0f} °C, because")
    assert "not in control" not in path[-1]
    assert "not in control" in explain(steady, 40, tree=tree, model=None).decision_path[-1]


def test_agents_hear_the_facts_the_path_and_only_checked_messages(day, tree):
    chat = scripted("The pump runs at 26 psi.", "It is calm. It is 987 °C.", "Wait ninety minutes.", "")
    explanation = explain(day, 40, tree=tree, **chat)
    control, sensor, maintenance, display = explanation.messages.values()
    assert list(explanation.messages) == AGENTS
    assert str(control) == "The pump runs at 26 psi."
    assert str(sensor).startswith("It is calm. [Model text withheld: its numbers failed the check. Plain facts:] Group")
    assert (sensor.dropped, maintenance.dropped, maintenance.kept) == (1, 1, ())
    assert str(display).startswith("[The model left out the figures. Plain facts:] Cabinet")
    prompts = chat["model"].prompts
    assert not re.search("987|ninety", repr(explanation) + str(explanation) + "".join(prompts))
    assert all(given in prompt for prompt in prompts for given in explanation.facts + explanation.decision_path)
    assert ["It is calm." in prompt for prompt in prompts] == [False, False, True, True]
    assert all(message.text in prompts[-1] for message in (control, sensor, maintenance))


def test_repeated_and_unfinished_sentences_are_left_out(day):
    chat = scripted('"Fine. Fine." It is not' + " so" * 99, "Well" + " and" * 99, "Fine. Good.", "Good.")
    messages = explain(day, 0, **chat).messages.values()
    assert [message.kept for message in messages] == [("Fine.",), (), ("Good.",), ()]
    assert all(message.fallback and not message.dropped for message in messages)


def test_the_guard_cannot_tell_what_a_true_number_belongs_to(day):
    explanation = explain(day, 0, **scripted(*["The wet bulb is 50 °C."] * 4))
    assert explanation.messages["control"].kept == ("The wet bulb is 50 °C.",)


def test_a_random_model_shows_no_number_of_its_own(day, saved):
    explanation = explain(day, 40, model=saved["qwen"])
    digits = [set(re.findall(r"\d+(?:\.\d+)?", text)) for text in (str(explanation), " ".join(explanation.facts))]
    assert digits[0] <= digits[1]
    assert any(message.fallback for message in explanation.messages.values())


def test_a_model_in_training_is_left_so(day):
    chat = scripted(*["Fine."] * 4)
    explain(day, 0, **chat)
    assert all(module.training for module in chat["model"].modules())


def test_pickled_weights_are_refused(day, tmp_path):
    model = tiny.model()
    model.config.save_pretrained(tmp_path)
    TOKENIZER.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(OSError, match="safetensors"):
        explain(day, 0, model=tmp_path)


def test_bad_input_is_named(day, saved):
    for options, message in (
        ({"day": None}, "`day`"),
        ({"step": 300}, "`step`.*0 to 299"),
        ({"step": -1}, "`step`"),
        ({"cabinet": 2}, "`cabinet`.*0 to 1"),
        ({"tree": FixedSetpoints()}, "`tree`"),
        ({"model": 3}, "`model`"),
        ({"processing_class": TOKENIZER}, "both or neither"),
        ({"model": tiny.model()}, "`processing_class`"),
        ({"model": saved["gpt2"]}, "chat template"),
        ({"model": tiny.model(max_position_embeddings=99), "processing_class": TOKENIZER}, "longer context"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            explain(**{"day": day, "step": 0, "model": None, **options})
