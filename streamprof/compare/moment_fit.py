"""Fits each moment of a pass on its own: the one that makes the peak changes with the size."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from streamprof.compare.peak_fit import Fit, fit_peaks

Moments = Mapping[str, list[int]]  # by phase, the live bytes after each birth

_FAR = 2  # times the highest measured value
_LITTLE, _NEXT_TO_NOTHING = 0.5, 0.05  # of a peak, that the value explains


class _Candidate(NamedTuple):
    fit: Fit
    is_one_moment: bool  # and not the highest of several


def fit_runs(
    hparam: str,
    fixed: dict[str, Any],
    peaks: Mapping[float, int],
    moments: Mapping[float, Moments],
    capacity: int | None,
) -> Fit:
    """With a capacity, the fit of whatever reaches it first."""
    chosen = _Candidate(fit_peaks(hparam, fixed, peaks, capacity), False)
    if capacity is None:
        return chosen.fit
    if all(moments.values()):
        candidates = list(_candidates(hparam, fixed, moments, capacity))
        limiting = [each for each in candidates if each.fit.largest_value is not None]
        # If even the part that does not grow is too much, the peaks say so already.
        if limiting and min(peaks.values()) <= capacity:
            chosen = min(limiting, key=lambda each: each.fit.largest_value or 0)
    fit = chosen.fit
    if fit.largest_value is not None and fit.quality != "poor" and not chosen.is_one_moment:
        _doubt_extrapolation(fit, fit.largest_value)
    # A measurement outranks the line.
    largest = -np.inf if fit.largest_value is None else fit.largest_value
    if too_big := [value for value, peak in peaks.items() if peak > capacity and value <= largest]:
        fit.cautions.append(f"But {hparam} = {min(too_big)} was measured above the capacity.")
    return fit


def _candidates(
    hparam: str, fixed: dict[str, Any], moments: Mapping[float, Moments], capacity: int
) -> Iterator[_Candidate]:
    values, runs = list(moments), list(moments.values())
    for phase in (phase for phase in runs[0] if all(run.get(phase) for run in runs)):
        levels = [run[phase] for run in runs]
        is_aligned = len(set(map(len, levels))) == 1 and (len(levels[0]) > 1 or not phase)
        series = {tuple(map(max, levels))}
        if is_aligned:
            series = {tuple(run[n] for run in levels) for n in _soonest(values, levels, capacity)}
        for each in sorted(series):
            fit = fit_peaks(hparam, fixed, dict(zip(values, each, strict=True)), capacity)
            fit.phase = phase or None
            yield _Candidate(fit, is_aligned)


def _soonest(values: list[float], levels: list[list[int]], capacity: int) -> set[int]:
    """The moments whose line, and whose parabola, reaches the capacity first."""
    x, y = np.array(values, float), np.array(levels, float)
    x /= np.abs(x).max()
    found = set()
    for degree in (1, 2)[: len(values) - 1]:
        terms = np.zeros((3, y.shape[1]))
        terms[: degree + 1] = np.polynomial.polynomial.polyfit(x, y, degree, full=True)[0]
        room, slope, curve = capacity - terms[0], terms[1], np.maximum(terms[2], 0)
        with np.errstate(divide="ignore", invalid="ignore"):
            reach = 2 * room / (slope + np.sqrt(slope**2 + 4 * curve * room))
        grows = (slope + curve >= 1) & np.isfinite(reach)
        found.add(int(np.where(grows, reach, np.inf).argmin()))
    return found


def _doubt_extrapolation(fit: Fit, largest: float) -> None:
    """Where little of a peak grows, a steeper moment may lie hidden below it."""
    high = fit.measured[1]
    peak = sum(factor * high**power for power, factor in enumerate(fit.coefficients))
    share = 1 - fit.coefficients[0] / peak if peak > 0 else 1
    if largest <= _FAR * high or share >= _LITTLE:
        return
    reason = (
        f"{fit.hparam} explains only {share:.1%} of the measured peak, and another moment of the "
        "step may grow faster. Record a larger value."
    )
    if share < _NEXT_TO_NOTHING:
        fit.largest_value, fit.quality = None, "poor"
    fit.cautions.append(
        f"These runs cannot tell what fits: {reason}"
        if fit.largest_value is None
        else f"That is an upper bound: {reason}"
    )
