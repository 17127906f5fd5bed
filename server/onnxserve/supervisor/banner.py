"""What a person sees at start-up: the models, the addresses and a line to paste."""

import shlex
from collections.abc import Sequence
from urllib.parse import quote

from onnxserve import __version__
from onnxserve.config.settings import Settings
from onnxserve.core.sequences import ONE_STEP_OPTIONS
from onnxserve.supervisor.model_record import Served
from onnxserve.supervisor.ports import Ports, host_and_port, url_of

_MAX_DESCRIBED_MODELS = 50


def address_lines(ports: Ports, settings: Settings) -> list[str]:
    """Worded as ONNX Runtime Server worded them, for scripts that wait on these lines."""
    return [
        f"GRPC Listening at: {host_and_port(ports.grpc)}",
        f"Listening at: {_scheme(settings)}://{host_and_port(ports.http)}",
    ]


def model_lines(models: Sequence[Served], standby_count: int) -> list[str]:
    lines = [f"onnxserve {__version__}", ""]
    for model in models[:_MAX_DESCRIBED_MODELS]:
        lines.append(f"Model {model.build.name}, version {model.build.version}")
        lines += [f"  {line}" for line in model.announcement.signature_lines]
    if len(models) > _MAX_DESCRIBED_MODELS:
        lines.append(f"... and {len(models) - _MAX_DESCRIBED_MODELS} more")
    if standby_count:
        lines.append(f"On standby, each to be loaded at its first request: {standby_count:,}")
    return (
        [*lines, ""] if models or standby_count else [*lines, "No model is being served yet.", ""]
    )


def curl_lines(models: Sequence[Served], ports: Ports, settings: Settings) -> list[str]:
    """A prediction that warm-up saw work, else metadata. Each is its model's main version."""
    url = url_of(ports, settings)
    model = min(models, key=lambda each: not each.announcement.example, default=None)
    words = [f"{url}/v1/models"]
    if model and (example := model.announcement.example):
        words = [
            *(ONE_STEP_OPTIONS if model.build.config.has_state else ()),
            "--data-binary" if example[1].startswith("@") else "-d",
            example[1],
            url + example[0],
        ]
    elif model:
        words = [f"{url}/v1/models/{quote(model.build.name, safe='')}/metadata"]
    key = ' -H "Authorization: Bearer $API_KEY"' if settings.api_keys else ""
    return ["", "Try it:", f"  curl{key} {shlex.join(words)}", f"  or open {url}/ui", ""]


def _scheme(settings: Settings) -> str:
    return "https" if settings.tls_cert else "http"
