import copy
import random

import pytest
import torch
from peft import LoraConfig, PrefixTuningConfig, PromptTuningConfig, get_peft_model
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode
from transformers import AttentionInterface, AttentionMaskInterface, LlamaForCausalLM
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from hf_optim.scoring import Scorer, _attention, _engine, _head
from hf_optim.scoring._encoding import Encoded
from hf_optim.scoring._engine import Engine
from tests import tiny

# Prompts and completions that share starts, a duplicate, and a completion that is a prefix of another.
EXAMPLES = [
    Encoded([5, 6, 7, 8, 9, 10, 11], [[20, 21, 22, 23, 24, 25], [30, 31, 32], [30, 31], [40]]),
    Encoded([5, 6, 40], [[50, 51, 52, 53, 54, 55, 56, 57, 303], [50, 61, 62]]),
    Encoded([9], [[0, 1, 2], [0, 1, 2]]),
]
SEQUENCES = [(prompt, ids) for prompt, completions in EXAMPLES for ids in completions]
UPSTREAM = torch.linspace(-1, 2, len(SEQUENCES))
PADDED = {"mistral_window", "gemma_window", "lfm2_hybrid", "bloom_alibi"}


def with_lora(model, **options):
    targets = ["q_proj", "v_proj"] if model.config.model_type == "mixtral" else "all-linear"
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
    monkeypatch.setattr(_head, "_CPU_TILE", (16, 100))
    monkeypatch.setattr(_head, "_KEPT_ELEMENTS", 4000)


@pytest.mark.parametrize("checkpointing", [False, True], ids=["stored", "checkpointed"])
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_values_and_gradients_match_a_naive_pass(architecture, lora, checkpointing, warned):
    model = tiny.model(architecture).train()
    if checkpointing:
        model.gradient_checkpointing_enable()
    assert_matches_naive(with_lora(model) if lora else model)
    assert len(warned("padded batches")) == (architecture in PADDED)


@pytest.mark.parametrize("architecture", sorted(tiny.ARCHITECTURES.keys() - PADDED))
def test_the_padded_path_matches_too(architecture, monkeypatch):
    monkeypatch.setattr(_engine.architecture, "packing_obstacle", lambda model: "been told to")
    assert_matches_naive(tiny.model(architecture))


@pytest.mark.parametrize("multiple", [None, 16])
@pytest.mark.parametrize("row_length", [12, 1000])
@pytest.mark.parametrize("form", ["cpu", "accelerator", "eager"])
def test_every_form_of_attention_and_any_padding(form, row_length, multiple, monkeypatch):
    monkeypatch.setattr(_engine, "_ROW_LENGTH", {"sdpa": row_length, "eager": row_length})
    if form == "accelerator":
        monkeypatch.setattr(_attention, "_LOOPING_DEVICES", ())
    if form != "eager":
        monkeypatch.setattr(_attention.PathAttention, "dense", property(lambda self: pytest.fail("built the square")))
    model = tiny.model(attention="eager" if form == "eager" else "sdpa")
    assert_matches_naive(model, Engine(model, pad_to_multiple_of=multiple))


def test_reentrant_checkpointing_with_a_positional_mask():
    model = tiny.model("gpt2").train()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    assert_matches_naive(model)


def test_a_model_that_touches_the_mask_sees_the_dense_one():
    def convert(module, args, kwargs):
        mask = kwargs["attention_mask"]
        return args, {**kwargs, "attention_mask": None if mask is None else torch.where(mask, 0.0, -1e30)}

    model = tiny.model()
    model.model.layers[0].self_attn.register_forward_pre_hook(convert, with_kwargs=True)
    assert_matches_naive(model)


def test_other_back_ends_repeat_the_prompt(warned):
    AttentionInterface.register("other_kernel", sdpa_attention_forward)
    AttentionMaskInterface.register("other_kernel", sdpa_mask)
    model = tiny.model(attention="other_kernel")
    assert len(Engine(model).packer(EXAMPLES).input_ids) == len(SEQUENCES)
    assert warned("other_kernel")
    assert_matches_naive(model)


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


@pytest.mark.parametrize("window", [None, 4], ids=["packed", "padded"])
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
    for module in (model, model.lm_head):
        module.register_forward_pre_hook(lambda module, args: calls.append(module))
    engine = Engine(model)
    engine(engine.packer(EXAMPLES))
    assert calls == [model, model.lm_head]
    assert "forward" not in vars(model.lm_head) and not model._forward_hooks
    assert copy.deepcopy(model)(torch.tensor([[1, 2]])).logits.shape == (1, 2, 304)


def test_only_distinct_prefixes_are_computed():
    batch = Engine(tiny.model()).packer(EXAMPLES)
    prefixes = {tuple((p + c)[:end]) for p, c in SEQUENCES for end in range(1, len(p + c))}
    assert batch.input_ids.numel() == len(prefixes)
    assert len(batch.read_at) == sum(len(completion) for _, completion in SEQUENCES)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_cost_is_linear_in_the_batch(attention):
    rng = random.Random(0)
    engine = Engine(tiny.model(attention=attention))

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
