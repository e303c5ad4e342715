"""Which settings to try, and which of them to recommend."""

from streamprof.base.units import format_size
from streamprof.predict.allocator.settings import MIB, parse_settings
from streamprof.snapshot.simulation import Outcome

SWEEP = tuple(
    map(
        parse_settings,
        (
            "",
            "expandable_segments:True",
            "max_split_size_mb:32",
            "max_split_size_mb:128",
            "max_split_size_mb:512",
            "roundup_power2_divisions:2",
            "roundup_power2_divisions:4",
            "roundup_power2_divisions:16",
        ),
    )
)
LEAST_SHARE = 0.02
LEAST_SAVING = 20 * MIB  # one segment more or less is chance


def merit(outcome: Outcome) -> tuple[int, ...]:
    """Lower is better. Of runs that fit, one that need not empty its cache is the faster."""
    if outcome.fits is False:
        return (1, 0, outcome.peak_reserved_bytes)
    return (0, outcome.retries, outcome.peak_reserved_bytes, outcome.stranded_bytes)


def is_worth_a_setting(before: int, after: int) -> bool:
    return before - after >= max(LEAST_SAVING, before * LEAST_SHARE)


def advise(recorded: Outcome, baseline: Outcome, best: Outcome) -> str:
    """`baseline` has the recorded settings, but older memory laid out afresh, as `best` has."""
    if recorded.fits is False and baseline.fits:
        return (
            "Allocated afresh, the same tensors fit with the recorded settings, so the cause is "
            "fragmentation older than the recording. Record from the start to compare settings."
        )
    change = f"Try PYTORCH_CUDA_ALLOC_CONF={best.conf}" if best.conf else "Try the default settings"
    if "expandable" in best.conf:
        change += " (Linux only)"
    peak = baseline.peak_reserved_bytes
    saving = peak - best.peak_reserved_bytes
    if baseline.fits is False:
        if best.fits:
            return f"{change}: with it, every request in the trace is predicted to be served."
        return "None of these settings makes the run fit: it must hold fewer bytes at once."
    if best.fits is not False and best.retries * 2 < baseline.retries:
        return (
            f"{change}: retries, which empty the cache to make room, are predicted to fall "
            f"from {baseline.retries:,} to {best.retries:,}."
        )
    if best.fits is not False and is_worth_a_setting(peak, best.peak_reserved_bytes):
        fall = f"{format_size(saving)} ({saving / peak:.0%})"
        return f"{change}: the peak is predicted to fall by {fall}."
    return "Keep the settings: none of the others is predicted to save enough to matter."
