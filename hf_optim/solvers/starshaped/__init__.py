"""Binary classification by starshaped polyhedral sets."""

from hf_optim.utils.imports import require

require("sklearn", extra="solvers", purpose="The starshaped classifier")

from hf_optim.solvers.starshaped.estimator import (  # noqa: E402
    StarshapedClassifier,
    StarshapedHead,
)
from hf_optim.solvers.starshaped.fans import (  # noqa: E402
    Fan,
    error_bound,
    vc_bound,
)
from hf_optim.solvers.starshaped.fitting import (  # noqa: E402
    ExactResult,
    LikelihoodResult,
    Uniqueness,
)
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
