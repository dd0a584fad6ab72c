"""PaZO's peers: MeZO's published procedure, written plainly, and FZOO's rule."""

from statistics import pstdev
from typing import Any

import torch
from torch import Tensor, nn

from hf_optim import PaZO
from hf_optim.optim.pazo.perturbation import perturbed
from hf_optim.optim.pazo.preconditioners import Measurement


def option_loss(model: Any, tokenizer: Any, rows: list[dict[str, Any]], shares_prompt: bool = False) -> Tensor:
    """One left-padded sequence for each option of one token; or, more kindly, one for each prompt."""
    texts = [row["prompt"] + choice for row in rows for choice in row["choices"][: 1 if shares_prompt else None]]
    batch = tokenizer(texts, padding=True, padding_side="left", return_tensors="pt").to(model.device)
    log_probs = model(**batch).logits[:, -2].float().log_softmax(-1)
    words = torch.tensor([[tokenizer(text).input_ids[0] for text in row["choices"]] for row in rows])
    scores = log_probs.gather(1, words.view(len(texts), -1).to(model.device)).view(len(rows), -1)
    return nn.functional.cross_entropy(scores, torch.tensor([row["label"] for row in rows], device=model.device))


@torch.inference_mode()
def mezo_step(model: Any, loss: Any, seed: int, lr: float = 1e-6, size: float = 1e-3) -> None:
    def add_noise(scale: float) -> None:
        torch.manual_seed(seed)
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=scale)

    add_noise(size)
    plus = loss()
    add_noise(-2 * size)
    minus = loss()
    add_noise(size)
    add_noise(-lr * (plus - minus).item() / (2 * size))


class FZOO(PaZO):
    """θ ← θ − lr · mean((ℓⱼ − ℓ₀) uⱼ) / std(ℓⱼ) over one-sided passes, with PaZO's normal noise and preconditioner."""

    @torch.no_grad()
    def probe(self, closure: Any) -> Tensor:
        self._current = step = self._begin()
        size, losses = self._shared["probe_size"], []
        for directions in (*step.directions.values(), {}):
            with perturbed({weight: direction.times(size) for weight, direction in directions.items()}):
                losses.append(closure())
        step.losses = torch.stack(losses)
        return losses[-1]

    def _update(self, step: Any, losses: list[float]) -> None:
        *others, unperturbed = losses
        for (draw, directions), loss in zip(step.directions.items(), others, strict=True):
            self._move(self._trained(), directions, (loss - unperturbed) / (len(others) * pstdev(others)), False)
            step.preconditioner.learn(Measurement(draw, (loss - unperturbed) / self._shared["probe_size"], 0.0))
