"""What a person sees at start-up: the models, the addresses and a line to paste."""

import shlex
from collections.abc import Sequence
from urllib.parse import quote

from onnxserve import __version__
from onnxserve.core.control import Loaded
from onnxserve.supervisor.ports import Ports, host_and_port


def address_lines(ports: Ports) -> list[str]:
    """Worded as ONNX Runtime Server worded them, for scripts that wait on these lines."""
    return [
        f"GRPC Listening at: {host_and_port(ports.grpc)}",
        f"Listening at: http://{host_and_port(ports.http)}",
    ]


def model_lines(models: Sequence[Loaded]) -> list[str]:
    lines = [f"onnxserve {__version__}", ""]
    for model in models:
        lines.append(f"Model {model.name}, version {model.version}")
        lines += [f"  {line}" for line in model.signature_lines]
    return [*lines, ""]


def curl_lines(models: Sequence[Loaded], ports: Ports) -> list[str]:
    """A prediction that warm-up saw work; failing that, the first model's metadata."""
    model = next((each for each in models if each.example_body), models[0])
    host = host_and_port(ports.http, to_connect=True)
    url = f"http://{host}/v1/models/{quote(model.name, safe='')}"
    words = (
        ["-d", model.example_body, f"{url}:predict"] if model.example_body else [f"{url}/metadata"]
    )
    return ["", "Try it:", f"  {shlex.join(['curl', *words])}", ""]
