"""PRO, the sampler and the optimizers beside their peers: in bf16 on one GPU, with a random Llama of 1.1B parameters.

`--tiny` rehearses the script on any device. A peer that is not installed is left out, and named.
"""

import argparse
import copy
import gc
import random
import sys
import tempfile
import traceback
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from _common import QUIET, Results, print_table, time_steps
from _exchange import EchoLink, LinkedSADL, OneRankOfDiLoCo
from _language import DEVICE
from _mezo import mezo_step
from _shapes import median_seconds, seconds, word_tokenizer
from datasets import Dataset
from transformers import AutoModelForCausalLM, GenerationConfig, LlamaConfig, PrinterCallback
from trl import KTOConfig, KTOTrainer

from hf_optim import ALTO, MSAM, SARA, ExplorationAdaptor, PaZO, PROConfig, PROTrainer
from hf_optim.optim.half_precision import MasterWeights, StochasticRoundingAdamW
from hf_optim.synthesis.decoding import Draft, Sampling, generate

FULL = {
    "vocab_size": 32000,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 22,
    "num_attention_heads": 32,
}
TINY = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}
COMPARISONS = (
    "half_precision",
    "flat_minima",
    "large_batches",
    "slow_links",
    "low_rank",
    "forward_only",
    "binary_feedback",
    "sampling",
)
Times = dict[str, float]


class Bench:
    """Each comparison returns seconds by contender, the peer first."""

    def __init__(self, is_tiny: bool) -> None:
        self.shape, self.tokens, self.batch = (TINY, 16, 2) if is_tiny else (FULL, 512, 8)
        self.words = [f"w{number}" for number in range(self.shape["vocab_size"] - 2)]
        self.tokenizer, self.rng = word_tokenizer(self.words), random.Random(0)

    def model(self) -> Any:
        config = LlamaConfig(**self.shape, num_key_value_heads=4, bos_token_id=None, eos_token_id=0, pad_token_id=0)
        torch.manual_seed(0)
        with torch.device(DEVICE):
            return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)

    def length(self) -> int:
        return self.rng.randint(self.tokens // 8, self.tokens)

    def rows(self, *columns: str) -> Dataset:
        def text() -> str:
            return "".join(f" {word}" for word in self.rng.choices(self.words, k=self.length()))

        return Dataset.from_list([{name: text() for name in ("prompt", *columns)} for _ in range(6 * self.batch)])

    def step_of(self, trainer_class: Any, config: Any, rows: Dataset) -> float:
        with tempfile.TemporaryDirectory() as folder:
            model, is_ours = self.model(), config.__module__.startswith("hf_optim")
            settings: dict[str, Any] = {
                "per_device_train_batch_size": self.batch,
                "num_train_epochs": 1,
                "bf16": True,
                "max_length": None,
            }
            settings |= {
                "activation_checkpointing": False,
                "precompute_ref_log_probs": True,
                **({"cache_dir": folder} if is_ours else {}),
            }
            args = config(f"{folder}/out", **QUIET, **settings)
            trainer = trainer_class(model, args=args, train_dataset=rows, processing_class=self.tokenizer)
            trainer.remove_callback(PrinterCallback)
            return time_steps(trainer)["seconds_per_step"]

    def binary_feedback(self) -> Times:
        rows = self.rows("completion").add_column("label", [True, False] * 3 * self.batch)
        return {
            "TRL's KTO, precomputed": self.step_of(KTOTrainer, KTOConfig, rows),
            "PRO": self.step_of(PROTrainer, PROConfig, rows),
        }

    def sampling(self) -> Times:
        """A random model never stops, so each answer is given its length."""
        model, size = self.model().eval(), 4 * self.batch
        drafts = [
            Draft(n, self.rng.choices(range(2, 200), k=self.length()), self.length() // 2, str(n))
            for n in range(4 * size)
        ]

        def padded() -> None:
            for batch in (drafts[first : first + size] for first in range(0, len(drafts), size)):
                inputs = self.tokenizer.pad(
                    {"input_ids": [d.prompt_ids for d in batch]}, padding_side="left", return_tensors="pt"
                )
                limit = max(draft.limit for draft in batch)
                config = GenerationConfig(do_sample=True, top_k=0, min_new_tokens=limit, max_new_tokens=limit)
                model.generate(**inputs.to(DEVICE), generation_config=config)

        ours = copy.deepcopy(sorted(drafts, key=lambda draft: -len(draft.prompt_ids)))
        return {
            "padded generate": seconds(padded),
            "sample_responses": seconds(lambda: list(generate(model, iter(ours), Sampling(), size))),
        }

    def forward_only(self) -> Times:
        model, ids = self.model().eval(), torch.randint(200, (2 * self.batch, self.tokens // 8), device=DEVICE)

        def loss() -> torch.Tensor:
            return model(input_ids=ids, labels=ids).loss

        optimizers = {"PaZO": PaZO(model, 5e-3, relative_lr=True), "PaZO, block": PaZO(model, 1e-6)}
        works = {name: partial(optimizer.step, loss) for name, optimizer in optimizers.items()}
        return median_seconds({"MeZO as published": partial(mezo_step, model, loss, 0), **works}, repeats=5, warm_ups=2)

    def with_gradients(self) -> Any:
        model = self.model()
        for weight in model.parameters():
            weight.grad = torch.randn_like(weight).mul_(1e-3)
        return model

    def steps_of(self, builders: dict[str, Any], steps: int = 4) -> Times:
        """A builder takes a model, and is None for a missing peer. One at a time, or the states would not fit."""

        def mean_seconds(optimizer: Any) -> float:
            def run(count: int) -> None:
                for _ in range(count):
                    getattr(optimizer, "train", lambda: None)()  # MSAM's perturbation counts
                    optimizer.step()

            run(steps)  # makes the state, and compiles the kernels
            return seconds(partial(run, steps)) / steps

        return {name: mean_seconds(build(self.with_gradients())) for name, build in builders.items() if build}

    def half_precision(self) -> Times:
        return self.steps_of(
            {
                "fused AdamW": fused_adamw,
                "with stochastic rounding": lambda model: StochasticRoundingAdamW(model.parameters()),
                "with master weights": lambda model: MasterWeights(fused_adamw(model)),
            }
        )

    def flat_minima(self) -> Times:
        return self.steps_of({"fused AdamW": fused_adamw, "MSAM": partial(MSAM, lr=1e-5)})

    def large_batches(self) -> Times:
        lamb = peer("pytorch_optimizer", "Lamb")
        return self.steps_of(
            {
                "Lamb": lamb and (lambda model: lamb(model.parameters(), 1e-5)),
                "ALTO": partial(ALTO, lr=1e-5),
                "the adaptor around fused AdamW": lambda model: ExplorationAdaptor(fused_adamw(model)),
            }
        )

    def slow_links(self) -> Times:
        """What a rank computes, over whole rounds. Nothing is sent."""
        ours = {f"SADL, one of {ranks} ranks": partial(LinkedSADL, EchoLink(ranks), lr=1e-5) for ranks in (2, 8)}
        return self.steps_of({"DiLoCo": OneRankOfDiLoCo, **ours}, steps=16)

    def low_rank(self) -> Times:
        """The first step refreshes the subspaces. A quarter of the layers, since GaLore's SVDs would take minutes."""
        layers, rank = self.with_gradients().model.layers, self.tokens // 4
        matrices = [weight for weight in layers[: -(-len(layers) // 4)].parameters() if weight.ndim == 2]
        group = {"params": matrices, "rank": rank, "update_proj_gap": 200, "scale": 0.25, "proj_type": "std"}
        optimizers: dict[str, Any] = {}
        if galore := peer("galore_torch", "GaLoreAdamW"):
            optimizers["galore-torch"] = galore([dict(group)], 1e-5, no_deprecation_warning=True)
        if apollo := peer("apollo_torch", "APOLLOAdamW"):
            optimizers["APOLLO"] = apollo([group | {"proj": "random", "scale_type": "channel"}], 1e-5)
        optimizers |= {"Muon": torch.optim.Muon(matrices, 1e-5), "SARA": SARA(matrices, 1e-5, rank=rank)}
        firsts = {f"{name}, first step": seconds(optimizer.step) for name, optimizer in optimizers.items()}
        return median_seconds({name: optimizer.step for name, optimizer in optimizers.items()}, 3) | firsts


def fused_adamw(model: Any) -> torch.optim.AdamW:
    return torch.optim.AdamW(model.parameters(), 1e-5, fused=True)


def peer(module: str, name: str) -> Any:
    try:
        return getattr(import_module(module), name)
    except ImportError as error:
        print(f"Left out: {name}, since {module} cannot be imported: {error}")
        return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--only", nargs="+", choices=COMPARISONS, default=COMPARISONS)
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks"))
    options = parser.parse_args()
    if DEVICE == "cpu" and not options.tiny:
        sys.exit("error: there is no CUDA device. `--tiny` rehearses the script without one.")
    bench, rows, failed = Bench(options.tiny), [], []
    results = Results(options.output / f"gpu{'_tiny' * options.tiny}.json", bench.shape)
    for comparison in options.only:
        try:
            times = results.get(comparison, getattr(bench, comparison))
        except Exception:  # the others still run
            traceback.print_exc()
            times = {}
            failed.append(comparison)
        rows += [[comparison, name, f"{t:.4f}", f"{next(iter(times.values())) / t:.2f}"] for name, t in times.items()]
        gc.collect()
        torch.cuda.empty_cache()
    print_table(["Comparison", "Contender", "Seconds", "Speed, relative to the first"], rows)
    if failed:
        sys.exit(f"error: {', '.join(failed)} failed; see above. The other figures are saved, and a rerun skips them.")


if __name__ == "__main__":
    main()
