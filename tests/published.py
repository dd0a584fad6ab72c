"""The shapes of the published models that the shipped configs name, so that estimates for them need no download."""

from transformers import AutoConfig


def _shape(model_type, layers, width, inner, heads, key_heads, vocabulary, **others):
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": inner, "vocab_size": vocabulary}
    return {"model_type": model_type, "num_attention_heads": heads, "num_key_value_heads": key_heads, **sizes, **others}


_QWEN_7B = _shape("qwen2", 28, 3584, 18944, 28, 4, 152064)
_QWEN_14B = _shape("qwen2", 48, 5120, 13824, 40, 8, 152064)
_VISION = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
SHAPES = {
    "microsoft/phi-4": _shape("phi3", 40, 5120, 17920, 40, 10, 100352, max_position_embeddings=16384),
    "Qwen/Qwen2.5-14B-Instruct": _QWEN_14B,
    "Qwen/Qwen2.5-Coder-14B-Instruct": _QWEN_14B,
    "Qwen/Qwen2.5-7B-Instruct": _QWEN_7B,
    "Qwen/Qwen2.5-Coder-7B-Instruct": _QWEN_7B,
    "Qwen/Qwen2.5-Math-7B-Instruct": _QWEN_7B,
    "deepseek-ai/DeepSeek-R1-Distill-Qwen-7B": _QWEN_7B,
    "mistralai/Mistral-Small-24B-Instruct-2501": _shape(
        "mistral", 40, 5120, 32768, 32, 8, 131072, head_dim=128, sliding_window=None
    ),
    "google/gemma-3-12b-it": {
        "model_type": "gemma3",
        "text_config": _shape("gemma3_text", 48, 3840, 15360, 16, 8, 262208, sliding_window=1024),
        "vision_config": {**_VISION, "image_size": 896, "patch_size": 14, "vision_use_head": False},
    },
    "Skywork/Skywork-Reward-Gemma-2-27B-v0.2": _shape(
        "gemma2", 46, 4608, 36864, 32, 16, 256000, head_dim=128, num_labels=1
    ),
}


def save_config(name, folder):
    """A folder that holds the model's config, and no weights."""
    AutoConfig.for_model(**SHAPES[name], dtype="bfloat16").save_pretrained(folder / name)
    return str(folder / name)
