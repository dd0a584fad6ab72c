"""Binary classification by starshaped polyhedral sets."""

from hf_optim._extras import require

require("sklearn", extra="solvers", purpose="The starshaped classifier")

from hf_optim.solvers.starshaped._bounds import error_bound, vc_bound  # noqa: E402
from hf_optim.solvers.starshaped._estimator import StarshapedClassifier  # noqa: E402
from hf_optim.solvers.starshaped._exact import ExactResult  # noqa: E402
from hf_optim.solvers.starshaped._fans import Fan  # noqa: E402
from hf_optim.solvers.starshaped._head import StarshapedHead  # noqa: E402
from hf_optim.solvers.starshaped._likelihood import LikelihoodResult, Uniqueness  # noqa: E402
from hf_optim.solvers.starshaped._plots import plot_landscape, plot_rate_path, plot_star  # noqa: E402

__all__ = [
    "ExactResult",
    "Fan",
    "LikelihoodResult",
    "StarshapedClassifier",
    "StarshapedHead",
    "Uniqueness",
    "error_bound",
    "plot_landscape",
    "plot_rate_path",
    "plot_star",
    "vc_bound",
]
