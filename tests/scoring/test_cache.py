import runpy
from contextlib import nullcontext

import pytest
import torch
from peft import LoraConfig, get_peft_model

from hf_optim import SourceModel
from hf_optim.scoring import cache
from hf_optim.scoring.cache import ScoringPass, score_cache, sequence_keys
from hf_optim.scoring.engine import Engine
from hf_optim.scoring.fingerprint import digest_model
from hf_optim.scoring.rendering import Encoded
from hf_optim.scoring.sources import Source
from hf_optim.utils.cache import Journal
from tests import tiny

ROWS = [Encoded([1, 2 + row], [[3] * (row + 1), [4, row]]) for row in range(8)]


@pytest.fixture
def score(cache_dir, monkeypatch):
    monkeypatch.setattr(cache, "_BLOCK_ROWS", 6)
    model = tiny.model()

    def run(rows=ROWS):
        scoring = ScoringPass("key", lambda: nullcontext(Engine(model)), cache_dir, torch.device("cpu"), 2)
        return scoring(rows, len(rows), "model")[0]

    run.model = model
    return run


def total(calls):
    return sum(rows for _, rows in calls)


def test_scores_come_back_in_order_and_only_new_rows_are_scored(score, scored_rows):
    first = score(ROWS[:5])
    everything = score(ROWS[::-1])
    expected = [tiny.naive_logp(score.model, p, c).item() for p, group in ROWS[::-1] for c in group]
    assert everything.tolist() == pytest.approx(expected, abs=1e-4)
    assert torch.equal(score(ROWS[:5]), first)
    assert total(scored_rows) == len(ROWS)


def test_a_killed_pass_resumes(score, scored_rows, cache_dir, warned):
    def kill_third_batch(module, args):
        if len(scored_rows) == 3:
            raise KeyboardInterrupt

    hook = score.model.register_forward_pre_hook(kill_third_batch)
    with pytest.raises(KeyboardInterrupt):
        score()
    hook.remove()
    (journal,) = cache_dir.rglob("*.log")
    journal.write_bytes(journal.read_bytes() + journal.read_bytes()[:30])  # a line that was cut off
    scored_rows.clear()
    score()
    assert total(scored_rows) == 4
    assert not warned()


@pytest.mark.parametrize(
    ("damage", "rescored"),
    [(lambda data: data.replace(b":-", b":-1", 1), 2), (lambda data: b"\x00\xffnonsense", 8)],
    ids=["one digit", "everything"],
)
def test_a_damaged_cache_is_reported_once_and_rebuilt(score, scored_rows, cache_dir, warned, damage, rescored):
    before = score()
    (journal,) = cache_dir.rglob("*.log")
    journal.write_bytes(damage(journal.read_bytes()))
    scored_rows.clear()
    assert torch.equal(score(), before) and torch.equal(score(), before)
    assert total(scored_rows) == rescored
    assert len(warned("damaged")) == 1


def test_scores_that_are_not_finite_are_refused_and_not_stored(score, cache_dir):
    score.model.lm_head.weight.data[0] = torch.nan
    with pytest.raises(FloatingPointError, match="not finite"):
        score()
    assert not list(cache_dir.rglob("*.log"))


def test_an_unwritable_cache_names_the_remedy(score, cache_dir):
    cache_dir.write_text("a file, not a folder")
    with pytest.raises(OSError, match="cache_dir"):
        score()


def test_version_1_journals_open(cache_dir):
    journal = cache_dir / "scores" / "v1" / "key" / "writer.log"
    journal.parent.mkdir(parents=True)
    journal.write_bytes(b'4335f30a {"135a9e4f3427776c79bb0a5ca6b393c5":-1.5}\n')
    assert score_cache(cache_dir, "key").entries[sequence_keys(Encoded([1, 2], [[3]]))[0]] == -1.5


def test_the_fingerprint_follows_what_scores_depend_on():
    def adapted(seed=0, **options):
        model = tiny.model()
        torch.manual_seed(seed)
        return digest_model(get_peft_model(model, LoraConfig(target_modules=["q_proj"], **options)))

    plain, edited = digest_model(tiny.model()), tiny.model()
    edited.model.norm.weight.data[0] += 1e-6
    assert plain == digest_model(tiny.model(use_cache=False, pad_token_id=None)) == adapted(1) == adapted(2, r=4)
    others = [digest_model(edited), digest_model(tiny.model(rms_norm_eps=0.1)), digest_model(tiny.model().bfloat16())]
    others += [adapted(init_lora_weights=False), adapted(init_lora_weights=False, lora_alpha=1)]
    assert len({plain, *others}) == 6


def test_a_models_own_code_is_part_of_its_scores_key(tmp_path, cache_dir):
    def scores(factor):
        file = tmp_path / "activation.py"
        file.write_text(f"import torch\nclass Own(torch.nn.Module):\n    def forward(self, x): return {factor} * x\n")
        model = tiny.model().eval()
        model.model.layers[0].mlp.act_fn = runpy.run_path(str(file))["Own"]()
        source = Source.of(SourceModel(model, processing_class=tiny.tokenizer()))
        return source.scoring_pass(cache_dir, torch.device("cpu"), None)([Encoded([1, 2], [[3, 4]])], 1, "own")[0]

    assert scores(1) != scores(50)


def test_entries_without_a_variant_serve_only_while_there_is_one_variant(tmp_path):
    Journal(tmp_path).add({"old": 1.0})
    Journal(tmp_path, "first").add({"new": 2.0})
    assert Journal(tmp_path, "first").entries == {"old": 1.0, "new": 2.0}
    assert Journal(tmp_path, "second").entries == {} and Journal(tmp_path, "first").entries == {"new": 2.0}
