"""Binary classification by starshaped polyhedral sets."""

from hf_optim.utils.imports import require

require("sklearn", extra="solvers", purpose="The starshaped classifier")

from hf_optim.solvers.starshaped.estimator import StarshapedClassifier, StarshapedHead  # noqa: E402
from hf_optim.solvers.starshaped.fans import Fan, error_bound, vc_bound  # noqa: E402
from hf_optim.solvers.starshaped.fitting import ExactResult, LikelihoodResult, Uniqueness  # noqa: E402
from hf_optim.solvers.starshaped.plots import plot_landscape, plot_rate_path, plot_star  # noqa: E402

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
