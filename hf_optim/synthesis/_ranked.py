"""InfiFPO's pairs: the best of a prompt's responses against the worst."""

import random

from datasets import Dataset

from hf_optim._logging import get_logger
from hf_optim._options import NUMBER
from hf_optim.synthesis._columns import as_dataset, by_prompt, pair_row, stored

logger = get_logger(__name__)


def build_ranked_pairs(samples: Dataset, *, pivot: str | None = None, seed: int = 0) -> Dataset:
    """One pair for each prompt whose rewards differ. Ties are drawn at random; a finished response wins them.

    Args:
        samples: Rows of `prompt`, `completion` and `reward`, and for `pivot` also `model`, which names their author.
        pivot: Build WRPO's three responses instead: `chosen` is the best of the other models, and `chosen_pivot` and
            `rejected` are this model's best and worst.
        seed: Breaks the ties.

    Returns:
        `prompt`, `chosen` and `rejected`, and with `pivot` also `chosen_pivot`. If the samples have `is_truncated`,
        `unfinished` names the sides that were cut off.
    """
    samples = as_dataset(samples, "samples", ["prompt", "completion", "reward", *["model"] * (pivot is not None)])
    rewards, texts = list(samples["reward"]), [hash(str(text)) for text in samples["completion"]]
    for index, reward in enumerate(rewards):
        if not (reward is None or isinstance(reward, bool) or NUMBER.holds(reward)):
            raise ValueError(f"Row {index} of the samples has the `reward` {reward!r:.80}. Give a number, or None.")
    is_cut = list(samples["is_truncated"]) if "is_truncated" in samples.column_names else [False] * len(samples)
    is_pivot = [name == pivot for name in samples["model"]] if pivot is not None else []
    if pivot is not None and len(set(is_pivot)) < 2:
        raise ValueError(f"`pivot={pivot!r}` must be one of several models; they are {sorted(set(samples['model']))}.")
    prompts, rows = by_prompt(samples), []
    for key, indices in prompts.items():
        judged = [index for index in indices if rewards[index] is not None]
        random.Random(f"{seed}:{key}").shuffle(judged)
        ranked = sorted(judged, key=lambda index: (rewards[index], not is_cut[index]))
        own = [index for index in ranked if pivot is None or is_pivot[index]]
        others = [index for index in ranked if pivot is None or not is_pivot[index]]
        worst = next((index for index in own if others and texts[index] != texts[others[-1]]), None)
        if worst is not None and rewards[others[-1]] > rewards[worst]:
            third = {} if pivot is None else {"chosen_pivot": own[-1]}
            rows.append(pair_row(samples, {"chosen": others[-1], "rejected": worst, **third}))
    cause = "all-equal rewards or none" + ("" if pivot is None else ", or no source's response above the pivot's worst")
    if not rows:
        raise ValueError(
            f"The samples give no pair: all {len(prompts)} prompts have {cause}. Use a judge that tells the responses "
            "apart, or draw more of them."
        )
    if len(rows) < len(prompts):
        logger.warning("%d of %d prompts have %s, and give no pair.", len(prompts) - len(rows), len(prompts), cause)
    return stored(rows)
