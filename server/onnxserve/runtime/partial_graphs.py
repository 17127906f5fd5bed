"""Sessions for a subset of a model's outputs.

onnxruntime runs every node whichever outputs are fetched, so computing less takes a smaller graph.
Callers choose the subsets, so the number and size of these sessions are bounded.
"""

import logging
import threading
from collections.abc import Callable, Collection

import onnxruntime

log = logging.getLogger(__name__)

# Gives the smaller model and its size in bytes, or None if there is none within the given size.
Pruner = Callable[[Collection[str], int], tuple[bytes, int] | None]

_MAX_SESSIONS = 16
_MAX_REMEMBERED_SUBSETS = 256
_MAX_TOTAL_BYTES = 64 * 1024 * 1024


class PartialGraphs:
    def __init__(
        self, prune: Pruner, open_native: Callable[[bytes], onnxruntime.InferenceSession]
    ) -> None:
        self._prune = prune
        self._open_native = open_native
        self._lock = threading.Lock()
        self._sessions: dict[frozenset[str], onnxruntime.InferenceSession | None] = {}
        self._free_bytes = _MAX_TOTAL_BYTES

    def session_for(self, output_names: Collection[str]) -> onnxruntime.InferenceSession | None:
        """None where the whole graph must run. Blocks the first time that a subset is seen."""
        subset = frozenset(output_names)
        if subset not in self._sessions:
            with self._lock:
                if subset not in self._sessions and len(self._sessions) < _MAX_REMEMBERED_SUBSETS:
                    self._sessions[subset] = self._open(subset)
        return self._sessions.get(subset)

    def _open(self, subset: frozenset[str]) -> onnxruntime.InferenceSession | None:
        if sum(session is not None for session in self._sessions.values()) >= _MAX_SESSIONS:
            return None
        try:
            pruned = self._prune(subset, self._free_bytes)
            if pruned is None:
                return None
            self._free_bytes -= pruned[1]
            return self._open_native(pruned[0])
        except Exception as error:  # The whole graph still gives the answer.
            log.debug("no partial graph for %s: %s", sorted(subset), error)
            return None
