"""The peak as a function of one hyperparameter."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from msgspec import Struct
from numpy.polynomial import Polynomial

# A square term, as attention has in sequence length, must earn its place.
_CURVE_FROM_POINTS = 4
_LINE_ERROR = 0.005  # of the highest peak
_CURVE_GAIN = 10
_GOOD_R_SQUARED = 0.98


class Fit(Struct):
    """peak = sum(coefficients[i] * value ** i), over the sessions that agree in `fixed`."""

    hparam: str
    fixed: dict[str, Any]
    model: Literal["linear", "quadratic"]
    coefficients: list[float]
    points: int
    measured: tuple[float, float]  # the lowest and the highest value
    r_squared: float
    max_error_bytes: int
    quality: Literal["good", "poor", "untested"]
    capacity: int | None = None
    largest_value: float | None = None
    extrapolated: bool = False
    cautions: list[str] = []
    phase: str | None = None  # the formula is that of this phase's moment that sets the limit


def fit_peaks(
    hparam: str, fixed: dict[str, Any], peaks: Mapping[float, int], capacity: int | None
) -> Fit:
    """Least squares through the peak at each of two values or more."""
    x, y = np.array(list(peaks), float), np.array(list(peaks.values()), float)

    def worst_error(polynomial: Polynomial) -> float:
        return float(np.abs(polynomial(x) - y).max())

    # `full` returns the doubt about nearly equal values, rather than warning of it.
    model = Polynomial.fit(x, y, 1, full=True)[0]
    if len(x) >= _CURVE_FROM_POINTS and worst_error(model) > max(_LINE_ERROR * y.max(), 1):
        curve = Polynomial.fit(x, y, 2, full=True)[0]
        if curve.coef[2] > 0 and worst_error(curve) * _CURVE_GAIN < worst_error(model):
            model = curve
    variation = float(((y - y.mean()) ** 2).sum())
    r_squared = 1 - float(((model(x) - y) ** 2).sum()) / variation if variation else 1.0
    coefficients = model.convert().coef.astype(float).tolist()
    fit = Fit(
        hparam=hparam,
        fixed=fixed,
        model="linear" if model.degree() == 1 else "quadratic",
        coefficients=coefficients + [0.0] * (model.degree() + 1 - len(coefficients)),
        points=len(x),
        measured=(min(peaks), max(peaks)),
        r_squared=round(r_squared, 6),
        max_error_bytes=round(worst_error(model)),
        quality="untested" if len(x) == 2 else "good" if r_squared >= _GOOD_R_SQUARED else "poor",
        capacity=capacity,
    )
    if capacity is not None:
        _solve(fit, model, peaks, capacity)
    return fit


def _solve(fit: Fit, model: Polynomial, peaks: Mapping[float, int], capacity: int) -> None:
    low, high = fit.measured
    if model(high) - model(low) < 1:
        fit.cautions.append(f"The peak does not grow with {fit.hparam}: these runs show no limit.")
        return
    whole = all(float(value).is_integer() for value in peaks)
    # Half a byte of room, so that rounding does not lose a value that fits exactly.
    roots = (model - (capacity + 0.5 * whole)).roots()
    largest = max((float(root.real) for root in roots if not root.imag), default=-math.inf)
    if not math.isfinite(largest) or (low > 0 and largest < (1 if whole else 0)):
        fit.cautions.append(f"No value of {fit.hparam} fits.")
        return
    fit.largest_value = largest = math.floor(largest) if whole else largest
    fit.extrapolated = not low <= largest <= high
