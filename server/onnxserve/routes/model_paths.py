"""Routes that name a model, with or without a version or a label."""

from onnxserve.transports.endpoints import HttpRequest


def model_paths(prefix: str, suffix: str = "") -> list[str]:
    choices = ("", "/versions/{version}", "/labels/{label}")
    return [f"{prefix}/models/{{name}}{choice}{suffix}" for choice in choices]


def model_of(request: HttpRequest) -> tuple[str, str]:
    """The name and the version or label in the path; empty where it has none."""
    return request.model_name, request.model_version
