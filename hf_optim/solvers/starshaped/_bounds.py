"""How much the stars of a fan can overfit."""

import math

from hf_optim._options import COUNT, NOT_NEGATIVE, SHARE, SWITCH, Rule
from hf_optim.solvers.starshaped._fans import Fan, check_fan

_CONFIDENCE = Rule(lambda value: NOT_NEGATIVE.holds(value) and 0 < value < 1, "above 0 and below 1")


def vc_bound(fan: Fan, *, free_center: bool = False) -> int:
    """The VC dimension of the fan's stars, which is the number of rays; with a free centre, an upper bound on it.

    A point's label then follows from the signs of k(d + 1) polynomials of degree at most 2 in the p = n + d parameters.
    By Warren's bound on sign patterns, m points have at most (16e·m·k(d + 1)/p)ᵖ labellings; shattering takes 2ᵐ.

    Args:
        fan: With n rays and k cones in d dimensions.
        free_center: Count the centre among the parameters.

    Examples:
        >>> vc_bound(Fan.regular(8)), vc_bound(Fan.regular(8), free_center=True)
        (8, 138)
    """
    check_fan(fan)
    SWITCH.check("free_center", free_center)
    count, dimension = fan.rays.shape
    if not free_center:
        return count
    parameters = count + dimension
    constant = math.log2(16 * math.e / parameters) + math.log2(fan._cone_count * (dimension + 1))
    points = parameters
    while (bound := math.floor(parameters * (constant + math.log2(points)))) > points:
        points = bound
    return points


def error_bound(
    fan: Fan, sample_size: int, training_error: float, *, confidence: float = 0.95, free_center: bool = False
) -> float:
    """What the true error of every star stays under, with this confidence, given its share of training errors.

    With V = `vc_bound` and m independent points it is training_error + √(2V·ln(em/V)/m) + √(ln(1/(1 − confidence))/2m),
    and at most 1. The fan, and any whitening or projection, must be chosen without those points; so must the centre,
    unless it is `free_center`.

    Args:
        fan: Of the stars.
        sample_size: m, the number of training points.
        training_error: From 0 to 1.
        confidence: The probability with which the bound holds.
        free_center: The centre was fitted to the same points.
    """
    COUNT.check("sample_size", sample_size)
    SHARE.check("training_error", training_error)
    _CONFIDENCE.check("confidence", confidence)
    dimension = vc_bound(fan, free_center=free_center)
    if sample_size < dimension:
        return 1.0
    capacity = math.sqrt(2 * dimension * math.log(math.e * sample_size / dimension) / sample_size)
    return min(1.0, training_error + capacity + math.sqrt(-math.log(1 - confidence) / (2 * sample_size)))
