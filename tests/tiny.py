"""Tiny models, tokenizers and data, and plain ways of computing what the package computes cleverly."""

import copy
import random

import torch
from datasets import Dataset
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

WORDS = ["the", "a", "cat", "dog", "bird", "sees", "likes", "finds", "red", "small", "house", "river", "and", "today"]
TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}"
    "{{ '<turn>' + message.role + '\n' + message.content + eos_token + '\n' }}"
    "{% endfor %}{{ '<turn>assistant\n' if add_generation_prompt }}"
)

_COMMON = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.2}
_LLAMA = {**_COMMON, "intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 8}
# Windows and chunks are shorter than the tests' rows.
_WINDOWED = {**_LLAMA, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_PROJECTOR = {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16}
_GEMMA4 = {
    **_WINDOWED,
    **{"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2},
    **{"global_head_dim": 16, "vocab_size_per_layer_input": 512, "hidden_size_per_layer_input": 4},
}
_PHI4_MINI = {
    **_LLAMA,
    **{"tie_word_embeddings": True, "max_position_embeddings": 8192, "partial_rotary_factor": 0.75},
    "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 3, "long_factor": [4.0] * 3},
}
_LLAMA4 = {
    **_LLAMA,
    **{"intermediate_size_mlp": 64, "num_local_experts": 4, "no_rope_layers": [1, 0]},
    **{"attention_chunk_size": 5, "floor_scale": 6, "attn_scale": 0.5},
}
_QWEN3_5 = {
    **_LLAMA,
    **{"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 8},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 1.0, "mrope_section": [2, 1, 1]},
}
ARCHITECTURES = {
    "llama": ("llama", _LLAMA),
    "qwen2": ("qwen2", {**_LLAMA, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", _LLAMA),
    "mistral_window": ("mistral", {**_LLAMA, "sliding_window": 4}),
    "gemma_window": ("gemma2", {**_WINDOWED, "final_logit_softcapping": 2.0, "attn_logit_softcapping": 0.3}),
    "gemma3": ("gemma3_text", _WINDOWED),
    "gemma3_vision": ("gemma3", {"text_config": _WINDOWED, "vision_config": _VISION, "mm_tokens_per_image": 4}),
    "gemma4": ("gemma4_text", _GEMMA4),
    "olmo3": ("olmo3", _WINDOWED),
    "phi4_mini": ("phi3", {**_PHI4_MINI, "sliding_window": 4}),
    "gpt_oss": ("gpt_oss", {**_WINDOWED, "num_local_experts": 4, "num_experts_per_tok": 2}),
    "llama4": ("llama4_text", _LLAMA4),
    "llama4_vision": ("llama4", {"text_config": _LLAMA4, "vision_config": {**_VISION, **_PROJECTOR}}),
    "qwen3_5": ("qwen3_5_text", _QWEN3_5),
    "qwen3_5_vision": ("qwen3_5", {"text_config": _QWEN3_5, "vision_config": {**_VISION, "depth": 1, "num_heads": 2}}),
    "phi": ("phi", {**_COMMON, "intermediate_size": 64}),
    "phi3": ("phi3", _LLAMA),
    "gpt2": ("gpt2", {**_COMMON, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}),
    "granite": ("granite", {**_LLAMA, "logits_scaling": 3.0}),
    "mixtral": ("mixtral", {**_LLAMA, "num_local_experts": 4, "router_aux_loss_coef": 0.5}),
    "lfm2_hybrid": ("lfm2", {**_LLAMA, "layer_types": ["conv", "full_attention"]}),
    "bloom_alibi": ("bloom", _COMMON),
}


def sentence(rng, low, high):
    return " ".join(rng.choices(WORDS, k=rng.randint(low, high)))


def tokenizer(size=300, *, template=TEMPLATE, bos=True, adds_eos=False, shuffle_seed=None):
    """A byte-level BPE whose pad token is its EOS."""
    rng = random.Random(0)
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(
        vocab_size=size, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    trained.train_from_iterator([sentence(rng, 8, 8) for _ in range(100)], trainer)
    if shuffle_seed is not None:
        import json

        model = json.loads(trained.to_str())["model"]
        ids = random.Random(shuffle_seed).sample(range(len(model["vocab"])), len(model["vocab"]))
        trained.model = models.BPE(dict(zip(model["vocab"], ids, strict=True)), [tuple(m) for m in model["merges"]])
    trained.decoder = decoders.ByteLevel()
    trained.add_special_tokens(["<s>", "</s>", "<turn>"])
    trained.post_processor = processors.TemplateProcessing(
        single=["<s>"] * bos + ["$A"] + ["</s>"] * adds_eos,
        special_tokens=[(token, trained.token_to_id(token)) for token in ("<s>", "</s>")],
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=trained,
        bos_token="<s>" if bos else None,
        eos_token="</s>",
        pad_token="</s>",
        chat_template=template,
    )


def model(architecture="llama", vocab_size=304, seed=0, attention=None, **changes):
    model_type, settings = ARCHITECTURES[architecture]
    no_ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    settings = copy.deepcopy(settings)
    settings.get("text_config", settings).update({"vocab_size": vocab_size, **no_ids, **changes})
    config = AutoConfig.for_model(model_type, **settings)
    torch.manual_seed(seed)
    attention = attention or ("eager" if model_type == "gemma2" else None)
    auto_class = AutoModelForImageTextToText if "text_config" in settings else AutoModelForCausalLM
    return auto_class.from_config(config, attn_implementation=attention)


def save(folder, architecture, its_tokenizer, seed=0, dtype=torch.float32, **changes):
    model(architecture, len(its_tokenizer) + 5, seed, **changes).to(dtype).save_pretrained(folder)
    its_tokenizer.save_pretrained(folder)
    return str(folder)


def chat(role, content):
    return [{"role": role, "content": content}]


def pairs(count=8, *, conversational=False, seed=0, sides=("chosen", "rejected")):
    rng = random.Random(seed)
    rows = [{"prompt": sentence(rng, 2, 9), **{s: " " + sentence(rng, 1, 9) for s in sides}} for _ in range(count)]
    if conversational:
        rows = [{k: chat("user" if k == "prompt" else "assistant", v.strip()) for k, v in r.items()} for r in rows]
    return Dataset.from_list(rows)


def ragged_pairs(count=8):
    """One long row among short ones."""
    rng = random.Random(0)
    long = {"prompt": sentence(rng, 20, 20), "chosen": " " + sentence(rng, 25, 25), "rejected": " a dog"}
    return Dataset.from_list([long, *pairs(count - 1)])


def thumbs(labels, seed=0):
    rows = pairs(len(labels), seed=seed, sides=("completion",))
    return rows.add_column("label", labels)


def ratings(*groups, seed=0):
    """A row for each list of scores."""
    rng = random.Random(seed)
    completions = [[" " + sentence(rng, 1, 9) for _ in scores] for scores in groups]
    prompts = [sentence(rng, 2, 9) for _ in groups]
    return Dataset.from_dict({"prompt": prompts, "completions": completions, "scores": list(groups)})


def mixture(count):
    """Pairs, thumbs and ragged ratings from 1 to 10, in turn."""
    groups = [[1.0, 10.0, 4.0, 7.0][: 2 + index % 3] for index in range(count)]
    kinds = pairs(count), thumbs([index % 3 > 0 for index in range(count)], seed=1), ratings(*groups, seed=2)
    nulls = {name: None for rows in kinds for name in rows.column_names}
    return Dataset.from_list([{**nulls, **kinds[index % 3][index // 3]} for index in range(count)])


def naive_logp(lm, prompt_ids, completion_ids):
    """One sequence, all its logits, a float64 softmax."""
    ids = torch.tensor([prompt_ids + completion_ids], device=lm.device)
    logits = lm(input_ids=ids, attention_mask=torch.ones_like(ids)).logits[0, -len(completion_ids) - 1 : -1]
    return logits.double().log_softmax(-1).gather(1, ids[0, -len(completion_ids) :, None]).sum()


def naive_text_logp(lm, its_tokenizer, prompt, completion):
    """The summed log-probability and length of a plain completion that starts on a token boundary."""
    prompt_ids = its_tokenizer(prompt)["input_ids"]
    completion_ids = its_tokenizer(prompt + completion + its_tokenizer.eos_token)["input_ids"][len(prompt_ids) :]
    return naive_logp(lm, prompt_ids, completion_ids), len(completion_ids)


def gradients(lm, loss):
    lm.zero_grad()
    loss.backward()
    found = {name: weight.grad.clone() for name, weight in lm.named_parameters() if weight.grad is not None}
    lm.zero_grad()
    assert any(gradient.any() for gradient in found.values())
    return found


def weights(lm):
    return {name: weight.detach().clone() for name, weight in lm.named_parameters() if weight.requires_grad}


def settings(tmp_path, **changes):
    """Training arguments for a quiet run of a few steps."""
    return {
        "output_dir": str(tmp_path / "out"),
        "use_cpu": True,
        "bf16": False,
        "report_to": "none",
        "disable_tqdm": True,
        "save_strategy": "no",
        "logging_steps": 1,
        "learning_rate": 1e-2,
        "num_train_epochs": 1,
        "per_device_train_batch_size": 4,
        **changes,
    }


def first_batch_loss(trainer):
    trainer.model.train()
    return trainer.compute_loss(trainer.model, next(iter(trainer.get_train_dataloader())))


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]
