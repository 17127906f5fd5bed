"""`.json` and `.pb`: files that are requests already."""

import json
from typing import Any, BinaryIO

from google.protobuf.message import DecodeError

from onnxserve.cli.files.array_outputs import PROTOBUF, is_array, post_and_save
from onnxserve.cli.files.csv_numbers import is_number
from onnxserve.cli.files.job import PredictJob
from onnxserve.cli.files.source import Source
from onnxserve.core.errors import CommandFailed
from onnxserve.schemas.generated import prediction_service_pb2 as pb

_NON_FINITE = ("NaN", "Infinity", "-Infinity")


def predict_json(job: PredictJob, source: Source, output: BinaryIO) -> None:
    """A body of any dialect; or only the instances, the inputs by name, or a task's texts."""
    with source.text(job.table.encoding) as file:
        text = file.read()
    try:
        document = json.loads(text, parse_int=float)
    except (ValueError, RecursionError) as error:
        hint = "; for JSON lines, add `--input-format jsonl`" * ("Extra data" in str(error))
        raise CommandFailed(f"{source.name} is not valid JSON: {error}{hint}") from None
    path = job.predict_path
    is_whole = isinstance(document, dict) and "inputs" in document
    if job.task and _is_for_task(document["inputs"] if is_whole else document, job):
        path, text = job.task_path, text if is_whole else f'{{"inputs": {text}}}'
    elif not isinstance(document, dict):
        text = f'{{"instances": {text}}}'
    elif not document.keys() & {"instances", "inputs", "values"}:
        text = f'{{"inputs": {text}}}'
    elif isinstance(inputs := document.get("inputs"), list) and any(
        isinstance(each, dict) and "datatype" in each for each in inputs
    ):
        path = f"{job.v2_path}/infer"
    output.write(job.post(path, text.encode()) + b"\n")


def _is_for_task(inputs: Any, job: PredictJob) -> bool:
    """Whether they are texts or base64, and not tensors, whose numbers may be quoted too."""
    while isinstance(inputs, list) and inputs:
        inputs = inputs[0]
    if isinstance(inputs, dict):
        own = {spec["name"] for spec in job.signature["inputs"]} | job.signature["aliases"].keys()
        return bool(inputs.keys() & {"text", "query", "source_sentence"} - own)
    return isinstance(inputs, str) and not is_number(inputs) and inputs not in _NON_FINITE


def predict_protobuf(job: PredictJob, source: Source, output: BinaryIO) -> None:
    """A PredictRequest; or one TensorProto, as in the test data of ONNX's models."""
    with source.binary() as file:
        body = file.read()
    try:
        if not _is_request(body):
            tensor, inputs = pb.TensorProto.FromString(body), job.main_inputs()
            name = inputs[0]["name"] if len(inputs) == 1 else tensor.name
            body = pb.PredictRequest(inputs={name: tensor}).SerializeToString()
    except DecodeError:
        raise CommandFailed(
            f"{source.name} is neither a PredictRequest nor a TensorProto"
        ) from None
    if job.output_suffix == ".pb":
        output.write(job.post(job.predict_path, body, PROTOBUF))
    elif job.output_suffix == ".json" and not all(map(is_array, job.signature["outputs"])):
        headers = PROTOBUF | {"accept": "application/json"}
        output.write(job.post(job.predict_path, body, headers) + b"\n")
    else:
        post_and_save(job, body, output)


def _is_request(body: bytes) -> bool:
    try:
        request = pb.PredictRequest.FromString(body)
    except DecodeError:
        return False
    return bool(request.inputs or request.values)
