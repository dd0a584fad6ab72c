"""MMSE averaging beside its theory; and on photographs, beside a single denoiser call and DPIR.

python benchmarks/denoiser_map.py                  # the theory alone
python benchmarks/denoiser_map.py --data FOLDER    # skimage/data, from the wheel of scikit-image 0.26

The noise is 0.1 for denoising (where the recipe makes 3 calls), 0.02 with a blur of width 1, and 0.01 with 16% of the
pixels missing, on a scale of 0 to 1. Inpainting starts every method from holes filled with the colours around them. The
recipe and DPIR (Zhang et al., 2021; written out here, with exact data steps and the same network) each choose among six
settings on a fifth photograph. The fourth test photograph is SpaceX's (public domain).
"""

import argparse
import math
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import torch
from _common import Results, mean_and_error, print_table
from PIL import Image, ImageOps
from scipy.optimize import brentq
from torch import Tensor

from hf_optim.solvers.denoiser_map import Blur, DiffusionDenoiser, GaussianDenoiser, prox, restore
from hf_optim.tasks.image_prior import load_model
from hf_optim.tasks.image_restoration import CALLS, OPTIONS, filled, psnr

MODEL, SIZE = "google/ddpm-cifar10-32", 32
VALIDATION, TEST = ["motorcycle_left.png"], ["astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg"]
NOISE = {"denoise": 0.2, "deblur": 0.04, "inpaint": 0.02}
DENOISING_STEPS = (1, 3, 10, 30)
DPIR = [{"initial_sigma": sigma, "weight": weight} for sigma in (2 * 49 / 255, 1.0) for weight in (0.05, 0.23, 1.0)]
CANDIDATES: dict[str, list[dict[str, Any]]] = {
    "deblur": [
        {"inner_growth": 0, "estimate": estimate, "momentum": momentum}
        for estimate in ("average", "denoised")
        for momentum in (0.5, 0.8, 0.9)
    ],
    "inpaint": [
        {"inner_growth": 0, "estimate": estimate, "initial_sigma": sigma}
        for estimate in ("average", "denoised")
        for sigma in (0.3, 1.0, 3.0)
    ],
}


class Spy:
    """Keeps the denoiser's inputs and outputs, and so every iterate of one long run."""

    def __init__(self, denoiser: Callable[[Tensor, float], Tensor]) -> None:
        self._denoiser = denoiser
        self.inputs: list[Tensor] = []
        self.outputs: list[Tensor] = []

    def __call__(self, z: Tensor, sigma: float) -> Tensor:
        self.inputs.append(z)
        self.outputs.append(self._denoiser(z, sigma))
        return self.outputs[-1]

    def prox(self, y: Tensor, variance: float, steps: int) -> tuple[Tensor, Tensor]:
        """The iterates and the outputs after 1, 2, … steps."""
        last = prox(self, y, variance=variance, max_steps=steps, progress=False).x
        return torch.stack([*self.inputs[1:], last]), torch.stack(self.outputs)


def logistic_denoiser(z: Tensor, sigma: float) -> Tensor:
    """For p ∝ 1 / cosh²(x / 2), by quadrature."""
    noise = torch.linspace(-10, 10, 2001, dtype=torch.float64)
    x = z[..., None] + sigma * noise
    return ((-(noise**2) / 2 - 2 * torch.cosh(x / 2).log()).softmax(-1) * x).sum(-1)


def theory(output: Path) -> None:
    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.3), layout="constrained")
    k = np.arange(1, 1001)
    y, variance, third_derivative = 3.0, 2.0, 1 / (3 * math.sqrt(3))
    exact = brentq(lambda x: x - y + variance * math.tanh(x / 2), 0, y)
    iterates, outputs = Spy(logistic_denoiser).prox(torch.tensor(y, dtype=torch.float64), variance, len(k))
    logistic = {
        "Theorem 1's bound": (np.log(k) + 7) / (k + 1) * (y - exact + variance**2 * third_derivative),
        "iterate (.x)": (iterates - exact).abs().numpy(),
        "last output (.denoised)": (outputs - exact).abs().numpy(),
    }
    # The paper's experiment. Gradient descent is given the exact score, and its error has a closed form.
    spread, start = np.array([1, 1 / 500]), np.array([3.0, 3.0])
    curvature = 1 + variance / spread
    iterates, _ = Spy(GaussianDenoiser([0, 0], np.diag(spread))).prox(torch.tensor(start), variance, len(k))
    descent = (1 - 0.8 * curvature / curvature.max()) ** k[:, None] * (start - start / curvature)
    gaussian = {
        "gradient descent": np.linalg.norm(descent, axis=1),
        "iterate (.x)": np.linalg.norm(iterates.numpy() - start / curvature, axis=1),
    }
    for ax, title, curves in ((left, "Logistic prior", logistic), (right, "Gaussian, condition number 500", gaussian)):
        steps = (1, 10, 100, 1000)
        print_table([title, *map(str, steps)], ([n, *(f"{c[s - 1]:.3g}" for s in steps)] for n, c in curves.items()))
        for name, curve in curves.items():
            ax.loglog(k, curve, label=name)
        ax.set(title=title, xlabel="steps", ylabel="distance to the proximal point")
        ax.legend(frameon=False)
    figure.savefig(output / "denoiser_map_theory.png", dpi=100)


def load_photographs(folder: Path, names: list[str]) -> Tensor:
    """The central square of each, scaled down to the model's size."""
    squares = [ImageOps.fit(Image.open(folder / name).convert("RGB"), (SIZE, SIZE)) for name in names]
    return torch.tensor(np.array(squares)).permute(0, 3, 1, 2) / 127.5 - 1


class Task:
    """Damaged photographs, and the start that every method is given."""

    def __init__(self, name: str, originals: Tensor, seed: int) -> None:
        self.originals, self.noise, self.calls = originals, NOISE[name], CALLS[name]
        known = torch.ones(SIZE, SIZE, dtype=torch.bool)
        if name == "inpaint":
            known[10:20, 10:20] = known[:, 25:27] = False
        self.operator: Callable[[Tensor], Tensor] = Blur.gaussian(1.0) if name == "deblur" else lambda x: x * known
        noise = torch.randn(originals.shape, generator=torch.Generator().manual_seed(seed))
        self.y = (self.operator(originals) + self.noise * noise) * known
        self.init = torch.stack([filled(image, known) for image in self.y])

    def score(self, method: Callable[["Task"], Tensor]) -> dict[str, Any]:
        start = time.process_time()
        estimates = method(self)
        return {**self.report(estimates), "seconds": (time.process_time() - start) / len(estimates)}

    def report(self, estimates: Tensor) -> dict[str, Any]:
        pixels = ((estimates.clamp(-1, 1) + 1) * 127.5).round().byte().permute(0, 2, 3, 1)
        scores = [psnr(*pair) for pair in zip(estimates, self.originals, strict=True)]
        return {"psnr": float(np.mean(scores)), "pixels": [image.numpy().tobytes().hex() for image in pixels]}


def ours(denoiser: Any, task: Task, **options: Any) -> Tensor:
    options |= {"max_evaluations": task.calls, "progress": False}
    return restore(denoiser, task.y, task.operator, noise=task.noise, init=task.init, **options).x


def dpir(denoiser: Any, task: Task, initial_sigma: float, weight: float) -> Tensor:
    """Half-quadratic splitting with exact data steps (Zhang et al., 2021). The defaults are 2 · 49/255 and 0.23."""
    transpose = task.operator(torch.eye(SIZE**2).reshape(-1, SIZE, SIZE)).flatten(1)
    eigenvalues, axes = torch.linalg.eigh((transpose @ transpose.T).double())
    x, pulled_back = task.init, task.y.flatten(2) @ transpose.T
    for sigma in np.geomspace(initial_sigma, task.noise, task.calls).tolist():
        coupling = weight * (task.noise / sigma) ** 2
        z = (pulled_back + coupling * x.flatten(2)).double() @ axes / (eigenvalues + coupling) @ axes.T
        x = denoiser(z.float().reshape(x.shape), sigma)
    return x


def denoising(denoiser: Any, task: Task) -> dict[str, Any]:
    iterates, outputs = Spy(denoiser).prox(task.y, task.noise**2, DENOISING_STEPS[-1])
    found = {"x": iterates, "denoised": outputs}
    return {f"{name}/{k}": task.report(values[k - 1]) for name, values in found.items() for k in DENOISING_STEPS}


def photographs(data: Path, output: Path, seeds: int) -> None:
    results = Results(output / "denoiser_map.json", {"model": MODEL, "noise": NOISE, "calls": CALLS, "test": TEST})
    validation, test = load_photographs(data, VALIDATION), load_photographs(data, TEST)
    denoiser = DiffusionDenoiser(*load_model(MODEL), progress=False)

    def tuned(name: str, method: Callable[..., Tensor], candidates: list[dict[str, Any]]) -> dict[str, Any]:
        task, label = Task(name, validation, seed=100), f"validation/{name}/{method.__name__}"
        runs = [results.get(f"{label}/{c}", task.score, partial(method, denoiser, **c)) for c in candidates]
        return candidates[int(np.argmax([run["psnr"] for run in runs]))]

    columns: dict[str, dict[str, list[dict[str, Any]]]] = {}
    for name, candidates in CANDIDATES.items():
        best, best_dpir = tuned(name, ours, candidates), tuned(name, dpir, DPIR)
        print(f"{name}: ours {best}, which the recipe {'uses' if best == OPTIONS[name] else 'lacks'}; DPIR {best_dpir}")
        methods: dict[str, Callable[[Task], Tensor]] = {
            "input": lambda task: task.y,
            "one call": lambda task: denoiser(task.init, task.noise),
            "paper's loop": partial(ours, denoiser),
            "recipe": partial(ours, denoiser, **best),
            "DPIR": partial(dpir, denoiser, **best_dpir),
        }
        columns[name] = {
            label: [results.get(f"{name}/{label}/{s}", Task(name, test, s).score, method) for s in range(seeds)]
            for label, method in methods.items()
        }
    tasks = [Task("denoise", test, seed) for seed in range(seeds)]
    runs = [results.get(f"denoise/{seed}", denoising, denoiser, task) for seed, task in enumerate(tasks)]

    def decibels(runs: list[dict[str, Any]]) -> str:
        return mean_and_error([run["psnr"] for run in runs], ".2f")

    print_table(
        ["denoise", *map(str, DENOISING_STEPS)],
        (
            [name, *(decibels([run[f"{name}/{k}"] for run in runs]) for k in DENOISING_STEPS)]
            for name in ("x", "denoised")
        ),
    )
    shown = {"one call": 1, "recipe: 3 calls": 3, "10 calls": 10, "30 calls": 30}
    denoised = {label: [run[f"denoised/{k}"] for run in runs] for label, k in shown.items()}
    columns = {"denoise": {"input": [task.report(task.y) for task in tasks], **denoised}, **columns}
    for name, row in columns.items():
        seconds = (f"{np.mean([run.get('seconds', np.nan) for run in runs]):.1f}" for runs in row.values())
        print_table([name, *row], [["dB", *map(decibels, row.values())], *[["seconds", *seconds]] * (name in OPTIONS)])
    draw(columns, tasks[0].report(test), output / "denoiser_map.png")


def draw(columns: dict[str, dict[str, list[dict[str, Any]]]], originals: dict[str, Any], file: Path) -> None:
    """The first seed of the first three photographs, one for each task."""
    figure, axes = plt.subplots(3, 6, figsize=(8.4, 4.9), layout="constrained")
    for index, (name, row) in enumerate(columns.items()):
        panels = {"original": originals, **{label: runs[0] for label, runs in row.items()}}
        for ax, (label, run) in zip(axes[index], panels.items(), strict=True):
            pixels = np.frombuffer(bytes.fromhex(run["pixels"][index]), np.uint8).reshape(SIZE, SIZE, 3)
            ax.imshow(pixels, interpolation="nearest")
            ax.set(xticks=[], yticks=[])
            ax.set_title(label, fontsize=10)
        axes[index, 0].set_ylabel(name)
    figure.savefig(file, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, help=f"a folder with {', '.join(VALIDATION + TEST)}")
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks"))
    parser.add_argument("--seeds", type=int, default=3, choices=range(2, 100), metavar="N", help="draws of the noise")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    theory(options.output)
    if options.data:
        photographs(options.data, options.output, options.seeds)


if __name__ == "__main__":
    main()
