"""Figures as the report and the progress bar write them."""

import math


def rate_text(rate: float) -> str:
    """To three digits, which is more than a second run would repeat."""
    rounded = float(f"{rate:.3g}")
    return f"{rounded:,.0f}" if rounded >= 100 else f"{rounded:g}"


def duration_text(seconds: float) -> str:
    if math.isinf(seconds):
        return "no reply"
    if seconds >= 1:
        return f"{rate_text(seconds)} s"
    return f"{seconds * 1000:.{2 if seconds < 0.001 else 3}g} ms".replace("1e+03", "1000")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
