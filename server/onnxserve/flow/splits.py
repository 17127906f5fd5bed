"""Shares out the requests that name no version, where a release splits a model's traffic."""

from collections import defaultdict

from onnxserve.core.names import FINGERPRINT_HEADER, ROUTING_KEY_HEADER
from onnxserve.flow.request import Request
from onnxserve.models.registry import Registry


def divide(requests: list[Request], registry: Registry) -> list[list[Request]]:
    """Requests for one model, by the `drawn_version` that each then has, if it needs one.

    A request keeps its version when it starts again, or one version's errors would be hidden by
    another's answers.
    """
    first = requests[0]
    names_version = first.pinned_version or first.model_version or first.sequence_holder
    routing = None if names_version else registry.routing_of(first.model_name)
    if routing is None or not routing.is_split:
        first.drawn_version = ""
        return [requests]
    if fingerprint := first.headers.get(FINGERPRINT_HEADER):
        first.drawn_version = registry.version_with(routing, fingerprint.decode("latin-1"))
        return [requests]
    parts: dict[str, list[Request]] = defaultdict(list)
    for request, drawn in zip(requests, routing.draw(len(requests)), strict=True):
        if request.drawn_version not in routing.shares:
            key = ROUTING_KEY_HEADER in request.headers and request.headers[ROUTING_KEY_HEADER]
            request.drawn_version = routing.version_of_key(key) if key else drawn
        parts[request.drawn_version].append(request)
    return list(parts.values())
