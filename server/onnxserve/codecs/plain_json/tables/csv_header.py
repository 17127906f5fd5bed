"""Tells a header, as MLflow's clients send, from a first row of values, as SageMaker's do.

Where a row could be either, the caller is asked to say. A wrong guess would shift every answer.
"""

from collections.abc import Sequence

from onnxserve.codecs.plain_json.tables.columns import (
    columns_in_order,
    expected_columns,
    is_numbered,
    is_shuffled,
    known_names,
    takes_any_names,
)
from onnxserve.codecs.plain_json.tables.csv_cells import is_word, takes_text
from onnxserve.core.errors import InvalidInput, quoted_list
from onnxserve.core.signature import Signature

_SAY_WHICH = "Send `Content-Type: text/csv; header=present` or `text/csv; header=absent`"


def is_header(number: int, cells: Sequence[str], is_only_row: bool, signature: Signature) -> bool:
    names = [name for name in map(str.strip, cells) if name]
    known = [name for name in known_names(names, signature) if name]
    has_only_words = all(map(is_word, names))
    # "1,0" is too usual as a row of values to be doubted.
    has_numbers = is_numbered(names) or (len(names) > 2 and is_shuffled(names))
    if names and (len(known) == len(names) or has_numbers):
        if any(map(is_word, names)):
            return True
        if not is_only_row and (known or all(cells[1:])):
            raise _unsure(number, cells, "pandas gives columns such numbers for names")
    if not any(map(is_word, names)) and not all(map(takes_text, signature.inputs.values())):
        return False
    try:
        feeds = columns_in_order(len(cells), signature)
    except InvalidInput:  # It fits only by name, if at all.
        if has_only_words or known:
            return True
        raise
    numeric = [
        cells[place]
        for feed in feeds
        if not takes_text(feed.spec)
        for place in feed.places
        if place is not None
    ]
    if not numeric:
        why = f"the model takes only text, and {expected_columns(signature)}"
        raise _unsure(number, cells, why)
    if known and not any(numeric):
        return True
    if not has_only_words or not any(map(is_word, numeric)):
        return False
    if takes_any_names(known, names, signature):
        # One word, or the same one throughout, may as well be a mark for a missing value.
        if len(set(names)) == len(names) > 1 and any(name[0].isalpha() for name in names):
            return True
    elif known:
        return True
    raise _unsure(number, cells, f"it has text for a number, and {expected_columns(signature)}")


def _unsure(number: int, cells: Sequence[str], why: str) -> InvalidInput:
    return InvalidInput(
        f"row {number} ({quoted_list(cells)}) could be a header, a title or values: {why}. "
        f"{_SAY_WHICH}, and no title"
    )
