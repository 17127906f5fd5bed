"""What there is to say about the sources. Each thing is logged once, for as long as it stays so."""

import contextlib
import logging
from collections import Counter
from collections.abc import Hashable, Iterator

log = logging.getLogger(__name__)


class Remarks:
    """They are kept by topic, since a look goes over only some of the sources."""

    def __init__(self) -> None:
        # With each, whether it says why something that may be a model was passed over.
        self._by_topic: dict[Hashable, dict[str, bool]] = {}
        self._counts: Counter[str] = Counter()
        self._current: dict[str, bool] = {}

    @contextlib.contextmanager
    def about(self, topic: Hashable) -> Iterator[None]:
        """What is said meanwhile takes the place of all that was said of that topic."""
        outer, self._current = self._current, {}
        try:
            yield
        finally:
            self.forget(topic)
            if self._current:
                self._by_topic[topic] = self._current
            self._current = outer

    def say(self, message: str, is_passed_over: bool = False) -> None:
        if message not in self._current:
            if not self._counts[message]:
                log.warning(message)
            self._counts[message] += 1
        self._current[message] = is_passed_over

    def forget(self, topic: Hashable) -> None:
        for message in self._by_topic.pop(topic, ()):
            self._counts[message] -= 1
            if not self._counts[message]:
                del self._counts[message]

    def listed(self, are_passed_over: bool) -> list[str]:
        """In the order in which they were logged."""
        kinds = {text: kind for said in self._by_topic.values() for text, kind in said.items()}
        return [text for text in self._counts if kinds.get(text) is are_passed_over]
