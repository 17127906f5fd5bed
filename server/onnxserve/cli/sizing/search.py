"""Chooses the rates to try. It knows no clock and no server."""

import math
from collections.abc import Callable

from onnxserve.cli.sizing.measurement import Measurement

# Gives None when there is no time for that rate.
Measure = Callable[[float], Measurement | None]

_PRECISION = 1.04
_STEP_UP = 1.2
_FIRST_STEP_DOWN = 0.8
# Under this share of the first rate, requests no longer meet, so a lower rate would be no quicker.
_LOWEST_SHARE = 0.02
_STEP_BACK_UP = 1.1
_CONFIRMED_SHARES = (1.0, 0.94, 0.86, 0.75, 0.6, 0.4, 0.2)


def search(
    measure: Measure, bound_s: float, first_rate: float, ceiling: float = math.inf
) -> Measurement | None:
    """The highest rate that held, up to `ceiling`.

    One pause of the machine can spoil a short run, so the search ends only at a rate that has
    failed twice.
    """
    best: Measurement | None = None
    failed: list[float] = []
    rate, step_down = min(first_rate, ceiling), _FIRST_STEP_DOWN
    while rate >= _LOWEST_SHARE * min(first_rate, ceiling) and (result := measure(rate)):
        if result.holds(bound_s):
            best, failed = result, [each for each in failed if each > rate]
        else:
            failed.append(rate)
        too_high = min(failed, default=math.inf)
        if best is None:
            rate, step_down = rate * step_down, step_down * _FIRST_STEP_DOWN
        elif best.rate >= ceiling:
            break
        elif not failed:
            rate = min(best.rate * _STEP_UP, ceiling)
        elif too_high > best.rate * _PRECISION:
            rate = math.sqrt(best.rate * too_high)
        elif failed.count(too_high) == 1:
            rate = too_high
        else:
            break
    return best


def confirm(measure: Measure, bound_s: float, rate: float) -> Measurement | None:
    """The first run that holds, at that rate or at ever lower ones."""
    for share in _CONFIRMED_SHARES:
        result = measure(share * rate)
        if result is None or result.holds(bound_s):
            return result
    return None


def climb_back(measure: Measure, bound_s: float, held: Measurement, ceiling: float) -> Measurement:
    """A slow spell of the machine can push `confirm` far down. It ends at two failures in a row."""
    failures = 0
    while failures < 2 and ceiling > held.rate * _PRECISION:
        if not (result := measure(min(held.rate * _STEP_BACK_UP, ceiling))):
            break
        held, failures = (result, 0) if result.holds(bound_s) else (held, failures + 1)
    return held
