import copy
import random

import pytest
import torch
from peft import LoraConfig, PrefixTuningConfig, PromptTuningConfig, get_peft_model
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode
from transformers import LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from hf_optim.scoring import Scorer, attention, head
from hf_optim.scoring import attention as span_attention
from hf_optim.scoring import engine as engine_module
from hf_optim.scoring.engine import Engine
from hf_optim.scoring.hooks import fused_norms
from hf_optim.scoring.rendering import Encoded
from tests import tiny

# Prompts and completions that share starts, a duplicate, and a completion that is a prefix of another.
EXAMPLES = [
    Encoded([5, 6, 7, 8, 9, 10, 11], [[20, 21, 22, 23, 24, 25], [30, 31, 32], [30, 31], [40]]),
    Encoded([5, 6, 40], [[50, 51, 52, 53, 54, 55, 56, 57, 303], [50, 61, 62]]),
    Encoded([9], [[0, 1, 2], [0, 1, 2]]),
]
SEQUENCES = [(prompt, ids) for prompt, completions in EXAMPLES for ids in completions]
PREFIXES = {tuple((p + c)[:end]) for p, c in SEQUENCES for end in range(1, len(p + c))}
UPSTREAM = torch.linspace(-1, 2, len(SEQUENCES))
PADDED = {"bloom_alibi"}


def with_lora(model, **options):
    has_experts = hasattr(model.config.get_text_config(), "num_local_experts")
    targets = ["q_proj", "v_proj"] if has_experts else "all-linear"
    conv1d = model.config.model_type == "gpt2"
    config = LoraConfig(r=2, init_lora_weights=False, fan_in_fan_out=conv1d, **{"target_modules": targets, **options})
    return get_peft_model(model, config)


def assert_matches_naive(model, engine=None):
    engine = engine or Engine(model)
    expected = torch.stack([tiny.naive_logp(model, *sequence) for sequence in SEQUENCES])
    found = engine(engine.packer(EXAMPLES)).logps
    assert found.dtype == torch.float32
    assert_close(found.double(), expected, rtol=1e-5, atol=1e-5)
    assert_close(*(tiny.gradients(model, (v * UPSTREAM).sum()) for v in (found, expected)), rtol=1e-3, atol=3e-4)


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    """Several ragged tiles each way, of which only some are kept for the backward pass."""
    monkeypatch.setattr(head, "_CPU_TILE", (16, 100))
    monkeypatch.setattr(head, "_KEPT_ELEMENTS", 4000)
    monkeypatch.setattr(span_attention, "_BLOCK", 3)


@pytest.mark.parametrize(("lora", "checkpointing"), [(False, False), (False, True), (True, True)])
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_values_and_gradients_match_a_naive_pass(architecture, lora, checkpointing, warned):
    model = tiny.model(architecture).train()
    if checkpointing:
        model.activation_checkpointing_enable()
    assert_matches_naive(with_lora(model) if lora else model)
    assert len(warned("padded batches")) == (architecture in PADDED)


@pytest.mark.parametrize("architecture", ["llama", "gemma_window", "gpt2", "granite", "lfm2_hybrid"])
def test_the_padded_path_matches_too(architecture, monkeypatch):
    monkeypatch.setattr(engine_module.architecture, "packing_obstacle", lambda model: "been told to")
    assert_matches_naive(tiny.model(architecture))


@pytest.mark.parametrize("architecture", ["llama", "mistral_window", "qwen3_5"])
def test_padding_to_a_multiple(architecture):
    model = tiny.model(architecture)
    assert_matches_naive(model, Engine(model, pad_to_multiple_of=16))


@pytest.mark.parametrize("architecture", ["gemma_window", "gpt_oss", "llama4"])
def test_the_triton_kernel_serves_each_layer_in_one_call(architecture, monkeypatch):
    kernel, calls = pytest.importorskip("hf_optim.scoring.attention_kernel"), []
    if torch.cuda.is_available():
        pytest.skip("the interpreter is off")
    attend = kernel.flash_attention
    monkeypatch.setattr(
        kernel, "flash_attention", lambda q, *args, **kwargs: calls.append(len(q)) or attend(q, *args, **kwargs)
    )
    model = tiny.model(architecture)
    engine = Engine(model)
    engine.check()
    monkeypatch.setattr(attention, "runs_triton", lambda device: True)
    assert_matches_naive(model, engine)
    assert calls == [len(PREFIXES)] * 2


@pytest.mark.parametrize("architecture", ["gemma_window", "granite", "phi"])
def test_the_fused_head(architecture, monkeypatch):
    """On a CPU, TRL's function folds its tiles in torch. These models have a soft cap, a scale and a bias."""
    model = tiny.model(architecture)
    engine = Engine(model)
    tiled = engine(engine.packer(EXAMPLES))
    monkeypatch.setattr(head, "runs_triton", lambda device: True)
    monkeypatch.setattr(head, "_FUSED_TILE", 100)
    monkeypatch.setattr(head, "_TiledHead", None)
    assert_matches_naive(model)
    assert_close(engine(engine.packer(EXAMPLES)), tiled)


class CentredRMSNorm(LlamaRMSNorm):
    def forward(self, hidden):
        return super().forward(hidden - hidden.mean(-1, keepdim=True))


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "olmo3"])
def test_only_true_rms_norms_are_fused(architecture, warned):
    model = tiny.model(architecture)
    norms = {module for module in model.modules() if "RMSNorm" in type(module).__name__}
    for norm in norms:
        torch.nn.init.normal_(norm.weight, 0.5, 0.3)
    norms.remove(model.model.norm)
    model.model.norm = CentredRMSNorm(32)
    assert fused_norms(model).keys() == norms
    assert_matches_naive(model)
    assert not warned()


def test_reentrant_checkpointing_with_a_positional_mask():
    model = tiny.model("gpt2").train()
    model.activation_checkpointing_enable({"use_reentrant": True})
    assert_matches_naive(model)


def test_two_batches_in_one_backward_pass_under_torchs_checkpoint_wrapper():
    model = tiny.model("qwen3_5", use_cache=False)
    apply_activation_checkpointing(model, check_fn=lambda module: "DecoderLayer" in type(module).__name__)
    engine = Engine(model)
    found = sum(engine(engine.packer(part)).logps.sum() for part in (EXAMPLES[:1], EXAMPLES[1:]))
    expected = sum(tiny.naive_logp(model, *sequence) for sequence in SEQUENCES)
    assert_close(tiny.gradients(model, found), tiny.gradients(model, expected), rtol=1e-3, atol=3e-4)


def test_a_model_that_was_loaded_with_flash_attention_is_packed(warned):
    model = tiny.model("mistral_window")
    expected = torch.stack([tiny.naive_logp(model, *sequence) for sequence in SEQUENCES])
    model.config._attn_implementation = "flash_attention_2"
    engine = Engine(model)
    assert_close(engine(engine.packer(EXAMPLES)).logps, expected.float())
    assert not warned() and model.config._attn_implementation == "flash_attention_2"


def shifts_tokens(module, args, output):
    return output + torch.nn.functional.pad(output, (0, 0, 1, -1))


def adds_a_bias(module, args, kwargs):
    length = kwargs["hidden_states"].shape[1]
    return args, {**kwargs, "position_bias": -torch.arange(length).float().expand(1, 4, length, length)}


def converts_the_mask(module, args, kwargs):
    mask = kwargs["attention_mask"]
    return args, {**kwargs, "attention_mask": None if mask is None else torch.where(mask, 0.0, -1e30)}


@pytest.mark.parametrize(
    ("hook", "reason"),
    [(shifts_tokens, "packed row differently"), (adds_a_bias, "`position_bias`"), (converts_the_mask, "TypeError")],
)
def test_a_model_that_cannot_be_packed_says_why_once(hook, reason, warned):
    model = tiny.model()
    if hook is shifts_tokens:
        model.model.layers[0].mlp.register_forward_hook(hook)
    else:
        model.model.layers[0].self_attn.register_forward_pre_hook(hook, with_kwargs=True)
    assert_matches_naive(model)
    assert_matches_naive(model)
    assert len(warned("padded batches")) == len(warned(reason)) == 1


@pytest.mark.parametrize("leaks", [False, True])
def test_the_check_tells_a_leak_from_rounding_in_bf16(leaks):
    model = tiny.model("gpt_oss", initializer_range=0.1).bfloat16()
    if leaks:
        model.model.layers[0].post_attention_layernorm.register_forward_hook(shifts_tokens)
    engine = Engine(model)
    engine.check()
    assert engine.packer.packs != leaks


@pytest.mark.parametrize("config", [PromptTuningConfig, PrefixTuningConfig])
def test_prompt_learning_adapters(config, warned):
    assert_matches_naive(get_peft_model(tiny.model(), config(task_type="CAUSAL_LM", num_virtual_tokens=3)))
    assert warned("prompt-learning")


@pytest.mark.parametrize("options", [{"target_modules": ["q_proj", "lm_head"]}, {"modules_to_save": ["lm_head"]}])
def test_adapted_heads(options):
    assert_matches_naive(with_lora(tiny.model(), **options))


def test_a_logit_transform_that_the_config_does_not_tell():
    class Sharpened(LlamaForCausalLM):
        def forward(self, input_ids, position_ids=None, **kwargs):
            output = super().forward(input_ids, position_ids=position_ids, **kwargs)
            output.logits = output.logits * output.logits.abs()
            return output

    assert_matches_naive(Sharpened(tiny.model(initializer_range=0.1).config))


@pytest.mark.parametrize("window", [None, 4], ids=["full", "window"])
def test_the_router_loss_is_that_of_a_padded_batch(window):
    model = tiny.model("mixtral", sliding_window=window)
    ids = [torch.tensor(prompt + completion) for prompt, completion in SEQUENCES]
    padded = torch.nn.utils.rnn.pad_sequence(ids, batch_first=True, padding_value=-1)
    expected = model(padded.clamp(min=0), attention_mask=(padded >= 0).long(), output_router_logits=True).aux_loss
    engine = Engine(model, aux_loss=True)
    found = engine(engine.packer(EXAMPLES)).aux_loss
    assert_close(found, expected)
    assert_close(tiny.gradients(model, found), tiny.gradients(model, expected), rtol=1e-3, atol=1e-5)
    assert_matches_naive(model, engine)


def test_one_call_that_leaves_the_model_as_it_was():
    model, calls = tiny.model(), []
    engine = Engine(model)
    engine.check()
    for module in (model, model.lm_head):
        module.register_forward_pre_hook(lambda module, args: calls.append(module))
    engine(engine.packer(EXAMPLES))
    assert calls == [model, model.lm_head]
    assert "forward" not in vars(model.lm_head) and not model._forward_hooks
    assert copy.deepcopy(model)(torch.tensor([[1, 2]])).logits.shape == (1, 2, 304)


def test_only_distinct_prefixes_are_computed():
    batch = Engine(tiny.model()).packer(EXAMPLES)
    assert batch.input_ids.numel() == len(PREFIXES)
    assert len(batch.read_at) == sum(len(completion) for _, completion in SEQUENCES)


@pytest.mark.parametrize("architecture", ["llama", "gemma_window"])
def test_cost_is_linear_in_the_batch(architecture, monkeypatch):
    monkeypatch.undo()
    rng = random.Random(0)
    engine = Engine(tiny.model(architecture))
    engine.check()

    def flops(rows):
        draw = lambda: rng.choices(range(300), k=40)  # noqa: E731
        batch = engine.packer([Encoded(draw(), [draw(), draw()]) for _ in range(rows)])
        # The counter does not know the CPU's fused kernel.
        with (
            torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
            FlopCounterMode(display=False) as count,
        ):
            engine(batch)
        return count.get_total_flops()

    # One unbounded row under a dense mask would cost over 50 times as much.
    assert flops(64) < 12 * flops(8)


def test_a_short_context_drops_the_prompts_start_and_then_slides():
    model = tiny.model("gpt2", max_position_embeddings=8)
    prompt, short, long = list(range(10, 20)), [30, 31], list(range(40, 49))
    engine = Engine(model)
    found = engine(engine.packer([Encoded(prompt, [short, long])]))
    windows = [(prompt[-4:], long[:4]), (long[:4], long[4:8]), (long[1:8], long[8:])]
    expected = [tiny.naive_logp(model, prompt[-6:], short), sum(tiny.naive_logp(model, *w) for w in windows)]
    assert_close(found.logps, torch.stack(expected).float())
    assert found.num_tokens.tolist() == [2, 9]


def test_long_half_precision_sequences_are_summed_in_float32():
    model = tiny.model(initializer_range=0.02).bfloat16()
    completion = random.Random(0).choices(range(300), k=600)
    engine = Engine(model)
    found = engine(engine.packer([Encoded([1], [completion])])).logps
    # bfloat16 would round a sum of about 3400 to a multiple of 16.
    assert found.item() == pytest.approx(tiny.naive_logp(model, [1], completion).item(), abs=0.1)
    assert all(gradient.isfinite().all() for gradient in tiny.gradients(model, found.sum()).values())


def test_no_tensor_holds_all_the_logits():
    model, largest = tiny.model(vocab_size=5000), []
    engine = Engine(model)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: largest.append(t.shape) or t, lambda t: t):
        engine(engine.packer(EXAMPLES))
    assert [shape for shape in largest if 5000 in shape] == [model.lm_head.weight.shape]


def test_the_public_scorer():
    model, tokenizer = tiny.model(), tiny.tokenizer()
    scores = Scorer(model, tokenizer).score(["the cat", "a dog"], [[" sees a bird", " likes"], [" finds"]])
    texts = [("the cat", " sees a bird"), ("the cat", " likes"), ("a dog", " finds")]
    logps, lengths = zip(*(tiny.naive_text_logp(model, tokenizer, *text) for text in texts), strict=True)
    assert_close(scores.mean_logps, torch.stack(logps).float() / torch.tensor(lengths))
    assert scores.logps.requires_grad
    with pytest.raises(ValueError, match="list of completions"):
        Scorer(model, tokenizer).score(["the cat"], [" sees"])
    with pytest.raises(ValueError, match="resize_token_embeddings"):
        Scorer(tiny.model(vocab_size=200), tokenizer).score(["the cat"], [[" sees"]])
