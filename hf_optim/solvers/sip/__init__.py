"""iDB-PD: minimise a worst case, under a constraint that must hold in every case."""

from hf_optim.solvers.sip._maximum import Maximum
from hf_optim.solvers.sip._minimize import SIPResult, minimize
from hf_optim.solvers.sip._robust import robust_loss, worst_case_weights

__all__ = ["Maximum", "SIPResult", "minimize", "robust_loss", "worst_case_weights"]
