"""IPO (Azar et al., 2023, arXiv:2310.12036), per token as in TRL."""

from torch import Tensor

from hf_optim.losses._pairwise import pair_loss


@pair_loss("ipo", per_token=True)
def ipo(chosen: Tensor, rejected: Tensor, beta: float) -> Tensor:
    """(h − 1 / 2β)², where h is the chosen answer's log-ratio less the rejected one's."""
    return (chosen - rejected - 1 / (2 * beta)).square()
