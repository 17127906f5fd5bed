"""Latency against rate, in characters."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from onnxserve.cli.sizing.wording import duration_text, rate_text

_ROWS, _COLUMNS, _LABEL_COLUMNS = 11, 60, 9
_TOP_OVER_BOUND = 4


class Point(NamedTuple):
    rate: float
    latency_s: float
    mark: str


def plot(points: Sequence[Point], bound_s: float) -> list[str]:
    """The scale of latency is logarithmic. A later point covers an earlier one."""
    top_s = _TOP_OVER_BOUND * bound_s
    bottom_s = min(bound_s / _TOP_OVER_BOUND, *(each.latency_s for each in points))
    step = math.log(top_s / bottom_s) / (_ROWS - 1)
    highest_rate = max(each.rate for each in points)
    bound_row = round(math.log(_TOP_OVER_BOUND) / step) or 1

    def row_of(latency_s: float) -> int:
        # Rounded away from the bound, so that no point seems to be on its wrong side.
        if latency_s > bound_s:
            return max(bound_row - math.ceil(math.log(min(latency_s, top_s) / bound_s) / step), 0)
        return min(bound_row + round(math.log(bound_s / latency_s) / step), _ROWS - 1)

    cells = [["-" if row == bound_row else " "] * _COLUMNS for row in range(_ROWS)]
    for point in points:
        cells[row_of(point.latency_s)][round(point.rate / highest_rate * (_COLUMNS - 1))] = (
            point.mark
        )
    lines = []
    for row, marks in enumerate(cells):
        seconds = float(f"{bound_s * math.exp((bound_row - row) * step):.2g}")
        label = duration_text(bound_s if row == bound_row else seconds)
        label = "more" if row == 0 else label if (row - bound_row) % 2 == 0 else ""
        lines.append(f"{label:>{_LABEL_COLUMNS}} |{''.join(marks)}".rstrip())
    margin = " " * _LABEL_COLUMNS
    middle, end = rate_text(highest_rate / 2), rate_text(highest_rate)
    scale = f"{0:<10}{middle:^{_COLUMNS - 20}}{end:>10} requests/s"
    return [*lines, f"{margin} +{'-' * _COLUMNS}", f"{margin}  {scale}"]
