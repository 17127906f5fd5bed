"""A curl line for a model, tried against a server before it is said to work."""

import json
import shlex
import struct
from typing import Any, NamedTuple

from onnxserve.cli.remote import JSON, Refused, Remote, model_path
from onnxserve.core.sequences import ONE_STEP_HEADERS, ONE_STEP_OPTIONS
from onnxserve.supervisor.model_record import Served

_URL = "http://localhost:8001"
_MAX_WRITTEN_CHARACTERS = 300


class Example(NamedTuple):
    command: str
    works: bool
    problem: str = ""


def curl_example(served: Served, metadata: dict[str, Any], remote: Remote) -> Example:
    build = served.build
    path, program = model_path("/v1", build.name) + ":predict", ""
    inputs = metadata["signature"]["inputs"]
    if served.announcement.example:  # Unlike the metadata's, it may hold what is not published.
        path, body = served.announcement.example
    elif build.config.samples:
        sample = build.config.samples[0]
        names = {spec["name"] for spec in inputs}
        is_body = isinstance(sample, dict) and ({"instances", "inputs"} - names) & sample.keys()
        body = json.dumps(sample if is_body else {"inputs": sample}, default=str)
    else:
        made_up = remote.get_json(
            model_path("/ui/api", build.name, build.version) + "/made-up-request"
        )
        if unfilled := made_up["unfilled"]:
            spec = next(each for each in inputs if each["name"] == unfilled[0])
            problem = f"none can be written as JSON for {spec['name']}, which is {spec['type']}"
            return Example("", False, problem)
        document = json.loads(made_up["body"])
        body = json.dumps(document)
        if len(body) > _MAX_WRITTEN_CHARACTERS:
            program = f"import json; print(json.dumps({_expression(document)}))"
    is_file = body.startswith("@")
    option = "--data-binary" if is_file else "-d"
    headers, options = (ONE_STEP_HEADERS, ONE_STEP_OPTIONS) if metadata["has_state"] else ({}, [])
    command = shlex.join(["curl", *options, option, "@-" if program else body, _URL + path])
    command = f"python3 -c {shlex.quote(program)} | {command}" if program else command
    try:
        remote.post(path, _black_picture() if is_file else body.encode(), JSON | headers)
    except Refused as refusal:
        return Example(command, False, refusal.reason)
    return Example(command, True)


def _black_picture(side: int = 256) -> bytes:
    """A BMP file: its two headers, and three bytes for each pixel."""
    pixels = bytes(3 * side * side)
    return (
        struct.pack("<2sI4xIIiiHH24x", b"BM", 54 + len(pixels), 54, 40, side, side, 1, 24) + pixels
    )


def _expression(value: Any) -> str:
    """In Python, with a list of equal items written as a product."""
    if isinstance(value, dict):
        members = (f"{_expression(key)}: {_expression(item)}" for key, item in value.items())
        return f"{{{', '.join(members)}}}"
    if isinstance(value, list):
        if len(value) > 1 and value.count(value[0]) == len(value):
            return f"[{_expression(value[0])}] * {len(value)}"
        return f"[{', '.join(map(_expression, value))}]"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)
