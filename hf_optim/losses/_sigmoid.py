"""DPO (Rafailov et al., 2023, arXiv:2305.18290), and its length-normalised form."""

from torch import Tensor
from torch.nn.functional import logsigmoid

from hf_optim.losses._pairwise import pair_loss


@pair_loss("sigmoid", per_token=False)
def sigmoid(chosen: Tensor, rejected: Tensor, beta: float) -> Tensor:
    """−log σ(β h), where h is the chosen answer's log-ratio less the rejected one's."""
    return -logsigmoid(beta * (chosen - rejected))


sigmoid_norm = pair_loss("sigmoid_norm", per_token=True)(sigmoid.formula)
