"""The estimate against real models, optimizers, steps and files; then what a run does with it."""

import inspect
import random
import re
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, DynamicCache

from hf_optim import SourceModel
from hf_optim.optim.names import optimizer_class
from hf_optim.scoring.checkpoints import Checkpoint
from hf_optim.trainers.fit import verdict
from hf_optim.trainers.fit.disk import Machine, downloads
from hf_optim.trainers.fit.memory import Bounds, Inference, Optimizer, Training
from hf_optim.trainers.fit.plan import Plan, check_supervised_run
from hf_optim.trainers.fit.shapes import Shape, loaded_shape, shape_of
from hf_optim.trainers.sft import SupervisedConfig, SupervisedTrainer
from tests import published, tiny
from tests.trainers.conftest import builder
from tests.trainers.test_memory import peak

WIDE = {"hidden_size": 128, "intermediate_size": 512, "head_dim": 32, "num_hidden_layers": 4}
GIB = 2**30


def lora():
    return LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")


def size_of(tensors):
    return sum(tensor.nbytes for tensor in tensors if isinstance(tensor, torch.Tensor))


def total(job):
    return sum(job.memory(job.tokens.likely).values())


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("fit") / "wide", "llama", tiny.tokenizer(), **WIDE)


@pytest.fixture(scope="module")
def phi4(tmp_path_factory):
    folder = published.save_config("microsoft/phi-4", tmp_path_factory.mktemp("published"))
    return shape_of(Checkpoint(folder), {"dtype": "float32"})


@pytest.fixture
def plans(monkeypatch):
    """Those that have been checked."""
    seen, check = [], Plan.check
    monkeypatch.setattr(Plan, "check", lambda plan, warns=True: seen.append(plan) or check(plan, warns))
    return seen


@pytest.fixture
def memory(monkeypatch):
    return lambda size, devices=1: monkeypatch.setattr(Machine, "of", lambda _: Machine(size, GIB, 1, devices))


@pytest.fixture
def sft(wide, tmp_path):
    rows = tiny.pairs(sides=("completion",))
    return builder(SupervisedTrainer, SupervisedConfig, tmp_path, model=wide, train_dataset=rows)


@pytest.mark.parametrize("architecture", ["qwen2", "gpt2", "mixtral", "lfm2_hybrid"])
def test_a_config_gives_the_sizes_of_the_loaded_model(architecture, tmp_path):
    folder = tiny.save(tmp_path, architecture, tiny.tokenizer(), dtype=torch.bfloat16)
    model, state = AutoModelForCausalLM.from_pretrained(folder), torch.get_rng_state()
    assert shape_of(Checkpoint(folder), {}).size == size_of(model.parameters())
    shapes = shape_of(Checkpoint(folder), {}, lora()), loaded_shape(model, lora())
    assert torch.equal(state, torch.get_rng_state())
    trained = get_peft_model(model, lora()).get_nb_trainable_parameters()[0]
    assert [sum(weight.numel for weight in shape.trained) for shape in shapes] == [trained] * 2


def test_quantised_weights_count_with_their_scales(wide):
    options = {"dtype": "bfloat16", "quantization_config": BitsAndBytesConfig(load_in_4bit=True)}
    model = AutoModelForCausalLM.from_pretrained(wide, device_map="cpu", **options)
    scales = [weight.quant_state.absmax for weight in model.parameters() if hasattr(weight, "quant_state")]
    estimate = shape_of(Checkpoint(wide), options)
    assert estimate.size == size_of([*model.parameters(), *scales]) and Shape.of(model).numel == estimate.numel


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sara", {"rank": 8}),
        ("sara", {"rank": 8, "inner": "adam", "state_dtype": "int8"}),
        ("msam", {}),
        ("alto", {}),
        ("sadl", {}),
    ],
)
def test_the_state_of_our_optimizers(name, options, dtype):
    model = tiny.model(**WIDE).to(dtype)
    optimizer = optimizer_class(name).factory()(model, lr=1e-3, **options)
    model(torch.tensor([[1, 2]])).logits.sum().backward()
    optimizer.step()
    model(torch.tensor([[1, 2]]))  # during a pass, MSAM's weights are perturbed
    held = [value for state in optimizer.state.values() for value in state.values()]
    held += getattr(optimizer, "_unperturbed", {}).values()
    assert sum(map(Optimizer(name, options).state, Shape.of(model).trained)) == pytest.approx(size_of(held), rel=0.05)


@pytest.mark.parametrize("architecture", ["llama", "mistral_window", "gemma_window"])
def test_the_key_value_cache(architecture):
    model = tiny.model(architecture)
    cache = DynamicCache(config=model.config)
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    model(torch.ones(3, 20, dtype=torch.long), **{name: cache})
    job = Inference("", Shape.of(model), Bounds(60, 60), batch_size=3, samples=True)
    held = size_of(part for layer in cache.layers for part in (layer.keys, layer.values))
    assert held <= job.memory(60)["key-value cache"] <= 4 / 3 * held  # a window of 4 keeps 3 tokens between steps


@pytest.mark.parametrize(
    "options", [{}, {"activation_checkpointing": False}, {"activation_checkpointing": False, "peft_config": lora()}]
)
def test_the_estimate_is_within_a_fifth_of_a_runs_tensors(pro, wide, plans, options):
    rng = random.Random(0)
    rows = [{name: " " + tiny.sentence(rng, 40, 40) for name in ("prompt", "chosen", "rejected")} for _ in range(8)]
    steps = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    trainer = pro(model=wide, train_dataset=Dataset.from_list(rows), **steps, **options)
    assert total(plans[0].jobs[-1]) == pytest.approx(peak(trainer.train), rel=0.2)


@pytest.mark.parametrize(
    "options",
    [
        {"save_total_limit": 2},
        {"model_init_kwargs": {"dtype": "bfloat16"}},
        {"model_init_kwargs": {"dtype": "bfloat16"}, "optim": "adagrad"},
        {"save_strategy": "epoch", "num_train_epochs": 2, "save_only_model": True},
    ],
)
def test_the_disk_estimate_matches_the_files(sft, plans, tmp_path, options):
    trainer = sft(**{"save_strategy": "steps", "save_steps": 1, "per_device_train_batch_size": 2, **options})
    trainer.train()
    trainer.save_model()
    checkpoints, export = plans[-1].files
    folders = list(tmp_path.glob("out/checkpoint-*"))
    assert checkpoints.count == len(folders) + ("save_total_limit" in options)
    assert checkpoints.size == pytest.approx(sum(file.stat().st_size for file in folders[0].iterdir()), rel=0.05)
    assert export.added(surely=True) == pytest.approx((tmp_path / "out/model.safetensors").stat().st_size, rel=0.05)


def test_only_missing_weights_count_as_a_download(tmp_path):
    snapshot = tmp_path / "models--org--model" / "snapshots" / ("a" * 40)
    tiny.save(snapshot, "llama", tiny.tokenizer(), dtype=torch.bfloat16, **WIDE)
    checkpoint = Checkpoint("org/model", {"cache_dir": tmp_path, "revision": "a" * 40, "local_files_only": True})
    shape, size = shape_of(checkpoint, {"dtype": "float32"}), (snapshot / "model.safetensors").stat().st_size
    assert not list(downloads(checkpoint, shape))
    (snapshot / "model.safetensors").unlink()
    assert [files.added(surely=True) for files in downloads(checkpoint, shape)] == [pytest.approx(size, rel=0.01)]


@pytest.mark.parametrize(
    ("options", "per_weight"),
    [
        ({"ranks": 1}, 16),
        ({"back_end": "fsdp"}, 16 / 8),
        # As in the ZeRO paper (Rajbhandari et al., 2020, figure 1).
        ({"back_end": "zero", "zero_stage": 1}, 4 + 12 / 8),
        ({"back_end": "zero", "zero_stage": 2}, 2 + 14 / 8),
        ({"back_end": "zero", "zero_stage": 3}, 16 / 8),
    ],
)
def test_each_back_end_splits_its_parts(phi4, options, per_weight):
    parts = Training("", phi4, Bounds(0, 0), **{"ranks": 8, "mixed": True, **options}).memory(0)
    assert parts["weights"] + parts["gradients"] + parts["optimizer state"] == pytest.approx(per_weight * 14.66e9, 1e-3)


def test_the_host_can_be_the_limit(phi4):
    job = Training("Phi-4", phi4.with_lora(8), Bounds(9, 9), ranks=8, mixed=True, checkpointing=True, is_converted=True)
    (shortage,) = verdict.memory_shortages(job, Machine(80 * GIB, 256 * GIB, 8, 8))
    assert shortage.is_sure and re.search(r"43\d.\d GiB.* host's memory.*FSDP2.*bfloat16", shortage.text)


def test_a_run_that_cannot_fit_stops_before_scoring_and_the_remedy_works(infifpo, wide, memory, scored_rows, warned):
    memory(9 * 2**20)
    with pytest.raises(ValueError, match=r"(?s)Training .*wide needs .*optimizer state.*`use_peft`.*`check_fit"):
        infifpo(model=wide)
    assert not scored_rows
    infifpo(model=wide, peft_config=lora())
    infifpo(model=wide, check_fit=False)
    assert not warned("fit")


def test_a_run_near_the_limit_only_warns(sft, memory, plans, warned):
    sft()
    memory(total(plans[-1].jobs[-1]))
    sft()
    assert len(warned("may not fit")) == 1


def test_a_supervised_run_stops_before_its_model_is_loaded(sft, memory, monkeypatch):
    memory(2**20)
    monkeypatch.delattr("transformers.PreTrainedModel.from_pretrained")
    with pytest.raises(ValueError, match="does not fit"):
        sft()


def test_a_source_that_will_not_be_loaded_here_stops_no_run(infifpo, wide, memory):
    memory(3 * 2**20)
    with pytest.raises(ValueError, match=r"Scoring with wide .*`source_bits: 4`"):
        infifpo(source_models=[wide])
    infifpo(source_models=[SourceModel(wide, model_init_kwargs={"device_map": "cpu"})])
    infifpo(source_models=[wide], check_fit=False)
    infifpo(source_models=[wide])  # from the cache


def test_loading_options_and_offloading_lower_the_estimate(sft, wide, memory, plans):
    memory(9 * 2**20)
    trainer = sft(model_init_kwargs={"num_hidden_layers": 1}, activation_checkpointing=False)
    trainer.args.gradient_accumulation_steps = 2
    for offloads in (False, True):
        trainer.args.activation_offloading = offloads  # afterwards, as TRL cannot do it on a CPU
        check_supervised_run(trainer.args, wide, trainer.train_dataset)
    assert total(plans[-1].jobs[-1]) < total(plans[-2].jobs[-1])


def test_one_process_may_spread_a_model_over_its_devices(sft, memory):
    memory(6 * 2**20, devices=8)
    sft()
    with pytest.raises(ValueError, match="on each device"):
        sft(model_init_kwargs={"device_map": None})


def test_a_model_that_cannot_be_sized_stops_no_run(sft, memory, monkeypatch):
    memory(1)
    monkeypatch.setattr(AutoModelForCausalLM, "from_config", lambda *args, **kwargs: torch.ones(1).item())
    assert sft().model is not None


def test_a_full_disk_stops_a_new_run_but_not_one_that_resumes(sft, wide, monkeypatch):
    weights = Path(wide, "model.safetensors").stat().st_size
    saving = {"save_strategy": "steps", "save_steps": 1, "per_device_train_batch_size": 2}
    monkeypatch.setattr(verdict, "disk_of", lambda folder: (0, 8 * weights))
    with pytest.raises(ValueError, match=r"4 checkpoints.*`save_total_limit: 1`"):
        sft(**saving)
    sft(**saving, save_total_limit=1).train()
    monkeypatch.setattr(verdict, "disk_of", lambda folder: (0, 5 * weights))
    sft(**saving, save_total_limit=1).train(resume_from_checkpoint=True)
