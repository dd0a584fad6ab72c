"""What is measured, saved and printed after the search."""

import json
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from hf_optim._cli.order_examples.arguments import OrderArguments
from hf_optim._cli.order_examples.loss import FewShotLoss, Measures
from hf_optim._cli.order_examples.rows import Rows, few_shot_prompt
from hf_optim._files import write_text
from hf_optim._formats import read_record, write_record
from hf_optim.reporting._estimates import Observed, change
from hf_optim.solvers.birkhoff import BirkhoffResult
from hf_optim.utils.folders import Claim, claim

_FORMAT_VERSION = 1
_RESULTS = ("examples.jsonl", "prompt.txt", "results.json")


def claim_folder(loss: FewShotLoss, rows: Rows, recipe: OrderArguments) -> AbstractContextManager[Claim]:
    def is_same_run(folder: Path) -> bool:
        """Of a release that noted no owner."""
        with suppress(OSError, ValueError), read_record(folder / "results.json", _FORMAT_VERSION) as stored:
            sizes = {name: len(part) for name, part in rows._asdict().items()}
            if (stored["model"], stored["rows"]) == (recipe.model_name_or_path, sizes):
                return abs(stored["orders"]["given"]["search_loss"] - loss(range(len(rows.examples)))) < 1e-4
        return False

    settings = {name: getattr(recipe, name) for name in ("separator", "max_evaluations", "random_orders", "seed")}
    return claim(
        recipe.output_dir,
        "order_examples",
        {"dataset_name": rows, **loss.identity, **settings},
        results=_RESULTS,
        inputs=[recipe.model_name_or_path, recipe.dataset_name, recipe.eval_dataset_name, recipe.examples],
        overwrite=recipe.overwrite_output_dir,
        recognise=is_same_run,
    )


def compare(loss: FewShotLoss, found: BirkhoffResult, rows: Rows, recipe: OrderArguments) -> dict[str, Any]:
    """The given order, random ones and the found one, on the rows that the search never saw."""
    rng, count = np.random.default_rng(recipe.seed), len(rows.examples)
    orders = [np.arange(count), *(rng.permutation(count) for _ in range(recipe.random_orders)), found.permutation]
    given, *others, best = (loss.measure(order, rows.held_out) for order in tqdm(orders, "Held-out rows"))
    figures = {
        "given": _means([given], [loss(orders[0])]),
        **({"random": _means(others, [loss(order) for order in orders[1:-1]])} if others else {}),
        "found": _means([best], [found.value]),
    }
    return {
        "model": recipe.model_name_or_path,
        "order": found.permutation.tolist(),
        "evaluations": found.steps,
        "rows": {name: len(part) for name, part in rows._asdict().items()},
        "orders": figures,
        "held_out_loss_change": change(Observed("mean", given.losses), Observed("mean", best.losses))._asdict(),
    }


def _means(held_out: list[Measures], search_losses: list[float]) -> dict[str, float]:
    means = {"search_loss": np.mean(search_losses), "held_out_loss": np.mean([each.losses for each in held_out])}
    if are_right := [each.is_right for each in held_out if each.is_right is not None]:
        means["held_out_accuracy"] = np.mean(are_right)
    return {name: float(mean) for name, mean in means.items()}


def save(results: dict[str, Any], rows: Rows, recipe: OrderArguments, claimed: Claim) -> None:
    folder, examples = claimed.path, [rows.examples[index] for index in results["order"]]
    if claimed.is_same_run and not claimed.leftovers and _has_order(folder, results["order"]):
        return  # the user may have edited the prompt since
    write_text(folder / "examples.jsonl", "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in examples))
    if isinstance(examples[0]["prompt"], str):
        write_text(folder / "prompt.txt", str(few_shot_prompt(examples, "", recipe.separator)))
    write_record(folder / "results.json", _FORMAT_VERSION, results)


def _has_order(folder: Path, order: list[int]) -> bool:
    with suppress(OSError, ValueError), read_record(folder / "results.json", _FORMAT_VERSION) as stored:
        return stored["order"] == order and (folder / "examples.jsonl").exists()
    return False


def summary(results: dict[str, Any], recipe: OrderArguments) -> str:
    names = [name.replace("held_out", "held-out").replace("_", " ") for name in results["orders"]["found"]]
    lines = [f"{'order':<8}" + "".join(f"{name:>20}" for name in names)]
    lines += [f"{name:<8}" + "".join(f"{x:>20.4f}" for x in row.values()) for name, row in results["orders"].items()]
    difference = results["held_out_loss_change"]
    interval = "" if difference["low"] is None else " (95% interval {low:+.4f} to {high:+.4f})".format(**difference)
    return "\n".join(
        [
            *lines,
            f"On {results['rows']['held_out']} held-out rows the loss changes by {difference['value']:+.4f}{interval}.",
            f"The best of {results['evaluations']} orders is {results['order']}. It is saved in {recipe.output_dir}.",
        ]
    )
