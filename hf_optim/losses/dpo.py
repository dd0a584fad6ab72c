"""DPO and its variants, under the names and with the meanings of TRL's `loss_type`.

Below, r is an answer's log-ratio, log π − log π_ref, and h is the chosen answer's r less the rejected one's.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

F_DIVERGENCES = ("reverse_kl", "forward_kl", "js_divergence", "alpha_divergence")
_LARGEST_EXPONENT = 80.0  # float32 overflows at 88


class Pairs(NamedTuple):
    """Each tensor has the shape (rows, 2): the chosen answer, then the rejected one."""

    logps: Tensor  # summed over the answer's tokens
    reference_logps: Tensor
    num_tokens: Tensor

    @property
    def ratios(self) -> Tensor:
        return self.logps - self.reference_logps


class Options(Protocol):
    """The fields of a `trl.DPOConfig` that the losses read."""

    beta: float
    label_smoothing: float
    discopop_tau: float
    f_divergence_type: str
    f_alpha_divergence_coef: float


Formula = Callable[[Pairs, Options], Tensor]  # gives one loss for each row


@dataclass(frozen=True)
class PairLoss:
    formula: Formula
    per_token: bool
    reads_margin: bool
    sorts: bool


LOSSES: dict[str, PairLoss] = {}


def pair_loss(
    *, per_token: bool = False, reads_margin: bool = True, sorts: bool = False
) -> Callable[[Formula], Formula]:
    """Make a function available as a `loss_type` of its name.

    Args:
        per_token: It divides log-ratios by the answers' lengths.
        reads_margin: It depends on `margin` alone, so any f-divergence applies.
        sorts: It sorts the batch, so only the mean of its result has a meaning.
    """

    def register(formula: Formula) -> Formula:
        LOSSES[formula.__name__] = PairLoss(formula, per_token, reads_margin, sorts)
        return formula

    return register


def margin(pairs: Pairs, options: Options, per_token: bool = False) -> Tensor:
    """h, with f'(π / π_ref) in place of r under another f-divergence (Wang et al., 2023, arXiv:2309.16240)."""
    scores, power = pairs.ratios, options.f_alpha_divergence_coef - 1
    if options.f_divergence_type == "forward_kl":
        scores = -torch.expm1(-scores)
    elif options.f_divergence_type == "js_divergence":
        scores = math.log(2) + logsigmoid(scores)
    elif options.f_divergence_type == "alpha_divergence" and abs(power) >= 1e-6:  # at α = 1 it is reverse KL
        scores = torch.expm1((power * scores).clamp(max=_LARGEST_EXPONENT)) / power
    if per_token:
        scores = scores / pairs.num_tokens
    return scores[:, 0] - scores[:, 1]


@pair_loss()
def sigmoid(pairs: Pairs, options: Options) -> Tensor:
    """DPO (Rafailov et al., 2023, arXiv:2305.18290): −log σ(β h)."""
    return -logsigmoid(options.beta * margin(pairs, options))


@pair_loss(per_token=True)
def sigmoid_norm(pairs: Pairs, options: Options) -> Tensor:
    """DPO on log-ratios per token."""
    return -logsigmoid(options.beta * margin(pairs, options, per_token=True))


@pair_loss(per_token=True)
def ipo(pairs: Pairs, options: Options) -> Tensor:
    """IPO (arXiv:2310.12036): (h − 1 / 2β)², on log-ratios per token."""
    return (margin(pairs, options, per_token=True) - 1 / (2 * options.beta)).square()


@pair_loss()
def hinge(pairs: Pairs, options: Options) -> Tensor:
    """SLiC's hinge (arXiv:2305.10425): max(0, 1 − β h)."""
    return (1 - options.beta * margin(pairs, options)).relu()


@pair_loss()
def robust(pairs: Pairs, options: Options) -> Tensor:
    """Robust DPO (arXiv:2403.00409): an unbiased estimate of DPO's loss if a share ε of the labels is flipped."""
    logit, flipped = options.beta * margin(pairs, options), options.label_smoothing
    return (flipped * logsigmoid(-logit) - (1 - flipped) * logsigmoid(logit)) / (1 - 2 * flipped)


@pair_loss()
def udpo(pairs: Pairs, options: Options) -> Tensor:
    """UDPO (arXiv:2607.03248): −log(σ(β h) + a σ(−β h)) with a = ε / (1 − ε), scaled to a steepest slope of 1."""
    logit, odds = options.beta * margin(pairs, options), options.label_smoothing / (1 - options.label_smoothing)
    if not odds:
        return -logsigmoid(logit)
    scale = (1 + math.sqrt(odds)) / (1 - math.sqrt(odds))
    return -scale * torch.logaddexp(logsigmoid(logit), math.log(odds) + logsigmoid(-logit))


@pair_loss()
def exo_pair(pairs: Pairs, options: Options) -> Tensor:
    """EXO (arXiv:2402.00856): KL(Bernoulli(σ(β h)) ‖ Bernoulli(1 − ε))."""
    logit, flipped = options.beta * margin(pairs, options), options.label_smoothing
    right = logit.sigmoid() * (logsigmoid(logit) - math.log1p(-flipped))
    return right + (-logit).sigmoid() * (logsigmoid(-logit) - math.log(flipped))


@pair_loss()
def discopop(pairs: Pairs, options: Options) -> Tensor:
    """DiscoPOP (arXiv:2406.08414): the logistic loss, blended by σ(β h / τ) into the exponential one."""
    logit = options.beta * margin(pairs, options)
    gate = logit / options.discopop_tau
    # The second term is σ(gate) · exp(−logit), whose factors would underflow and overflow apart.
    return -logsigmoid(logit) * (-gate).sigmoid() + (logsigmoid(gate) - logit).exp()


@pair_loss(reads_margin=False)
def nca_pair(pairs: Pairs, options: Options) -> Tensor:
    """NCA (arXiv:2402.05369): raises the chosen reward itself, and not only the margin."""
    chosen, rejected = (options.beta * pairs.ratios).unbind(1)
    return -logsigmoid(chosen) - (logsigmoid(-chosen) + logsigmoid(-rejected)) / 2


@pair_loss(reads_margin=False)
def bco_pair(pairs: Pairs, options: Options) -> Tensor:
    """BCO (arXiv:2404.04656): each reward is the logit of a binary classifier."""
    chosen, rejected = (options.beta * pairs.ratios).unbind(1)
    return -logsigmoid(chosen) - logsigmoid(-rejected)


@pair_loss(reads_margin=False)
def sppo_hard(pairs: Pairs, options: Options) -> Tensor:
    """SPPO with hard labels (arXiv:2405.00675): the log-ratios aim at ±1 / 2β."""
    chosen, rejected = pairs.ratios.unbind(1)
    target = 1 / (2 * options.beta)
    return (chosen - target).square() + (rejected + target).square()


@pair_loss(reads_margin=False)
def apo_zero(pairs: Pairs, options: Options) -> Tensor:
    """APO (arXiv:2408.06266), for chosen answers that are better than the model's own."""
    chosen, rejected = (options.beta * pairs.ratios).unbind(1)
    return (-chosen).sigmoid() + rejected.sigmoid()


@pair_loss(reads_margin=False)
def apo_down(pairs: Pairs, options: Options) -> Tensor:
    """APO, for chosen answers that are worse than the model's own: both fall, and the rejected one further."""
    chosen, rejected = (options.beta * pairs.ratios).unbind(1)
    return chosen.sigmoid() + (rejected - chosen).sigmoid()


@pair_loss(reads_margin=False, sorts=True)
def aot(pairs: Pairs, options: Options) -> Tensor:
    """AOT (arXiv:2406.05882): each quantile of the policy's margins should exceed the reference's."""
    policy, reference = (logps[:, 0] - logps[:, 1] for logps in (pairs.logps, pairs.reference_logps))
    return _dominance(policy, reference, options)


@pair_loss(reads_margin=False, sorts=True)
def aot_unpaired(pairs: Pairs, options: Options) -> Tensor:
    """AOT between the chosen answers' log-ratios and the rejected ones'."""
    return _dominance(pairs.ratios[:, 0], pairs.ratios[:, 1], options)


def _dominance(higher: Tensor, lower: Tensor, options: Options) -> Tensor:
    logit, flipped = options.beta * (higher.sort().values - lower.sort().values), options.label_smoothing
    return -(1 - flipped) * logsigmoid(logit) - flipped * logsigmoid(-logit)


def discount_tail(whole: Tensor, shared: Tensor, alpha: float) -> Tensor:
    """LD-DPO (arXiv:2409.06411): the tokens beyond a pair's shorter answer count α times. `shared` sums the others."""
    return shared + alpha * (whole - shared)


def on_policy_weights(logps: Tensor, log_collision: Tensor, num_tokens: Tensor) -> Tensor:
    """WPO (arXiv:2406.11827): how likely the policy is to write both answers. `log_collision` sums log Σ_v π(v)²."""
    return ((logps - log_collision) / num_tokens).sum(1).exp().detach()
