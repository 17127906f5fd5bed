"""`POST /models/MODEL`: the model's task, whichever that is."""

from collections.abc import Callable
from typing import Any

import orjson

from onnxserve.codecs.huggingface.bodies import File, Message, is_file, is_plain_text, read_message
from onnxserve.codecs.json_values.parsing import expect, shown
from onnxserve.codecs.json_values.tensors import is_base64_object
from onnxserve.codecs.json_values.writing import rows_text
from onnxserve.codecs.members import Members, read_options
from onnxserve.codecs.texts import (
    check_sizes,
    one_or_several,
    read_pairs_with_query,
    read_texts,
    read_texts_or_ids,
    read_texts_or_pairs,
)
from onnxserve.config import model_config as tasks
from onnxserve.core.errors import InvalidInput, quoted
from onnxserve.core.tensors import Array
from onnxserve.flow.codec import Codec, DecodedWork
from onnxserve.flow.request import Reply, Request
from onnxserve.models.info import ModelInfo
from onnxserve.tasks.choosing import require_task
from onnxserve.tasks.image.classification import DEFAULT_TOP_K, ImageClassification
from onnxserve.tasks.image.detection import ObjectDetection
from onnxserve.tasks.image.embeddings import ImageEmbedding
from onnxserve.tasks.image.work import Pictures
from onnxserve.tasks.text.classification import TextClassification
from onnxserve.tasks.text.embeddings import Embedding
from onnxserve.tasks.text.entities import STRATEGIES, EntityFinding
from onnxserve.tasks.text.reranking import Reranking

_ACTIVATIONS = ("softmax", "sigmoid", "none")


class TaskCodec(Codec):
    dialect = "task"
    reads_query = True

    def work_bytes(self, request: Request) -> int:
        return 0 if is_file(request) else len(request.body)  # A file is only handed on.

    def parse(self, request: Request, is_hasty: bool = False) -> None:
        if not is_hasty:  # Nothing is split off, so it would only be parsed twice.
            request.message = read_message(request, self.max_values)

    def decode(self, request: Request, info: ModelInfo) -> DecodedWork:
        require_task(info)
        message: Message = request.message
        inputs = message.inputs
        if info.task.takes == "text" and isinstance(inputs, File):
            inputs = _plain_text(inputs, request, info)
        elif info.task.takes == "text" and type(inputs) is list and File in map(type, inputs):
            raise InvalidInput(f"{_takes_text(info)}; the upload has {len(inputs)} files")
        decoded = _READERS[info.task.name or ""](inputs, message.parameters, info)
        message.parameters.refuse_rest({"encoding_format": ("float",)})
        return decoded


def json_reply(document: Any) -> Reply:
    return Reply(orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY))


def vectors_reply(vectors: Array, is_list: bool) -> Reply:
    rows = rows_text(vectors)
    return Reply(b"[%b]" % b",".join(rows) if is_list else rows[0])


def ranking(inputs: Members, members: Members, info: ModelInfo, is_teis: bool) -> DecodedWork:
    key, documents = inputs.take("texts", "documents")
    pairs, labels = read_pairs_with_query(inputs.take("query")[1], documents, key)
    work = Reranking(info, pairs, labels, read_options(members))
    is_raw, top_k = members.switch("raw_scores"), members.count("top_k", "top_n")
    returns_text = members.switch("return_text", "return_documents")
    activation = "none" if is_raw else work.model.probability_activation if is_teis else None

    def encode() -> Reply:
        order, scores = work.ranked(activation)
        results = [{"index": index, "score": scores[index]} for index in order[:top_k]]
        for each in results if returns_text else ():
            each["text"] = pairs[each["index"]][1]
        return json_reply(results)

    return DecodedWork(work, encode)


def _takes_text(info: ModelInfo) -> str:
    return f'model {quoted(info.name)} takes text, as {{"inputs": "..."}} or as a text/plain body'


def _plain_text(file: File, request: Request, info: ModelInfo) -> str:
    if not is_plain_text(request):
        raise InvalidInput(f"{_takes_text(info)}; {file.label} is neither")
    try:
        return file.content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidInput(f"the body is not UTF-8, at byte {error.start}") from None


def _embed_texts(inputs: Any, members: Members, info: ModelInfo) -> DecodedWork:
    options, dimensions = read_options(members), members.count("dimensions")
    if type(inputs) is dict:
        given = Members(inputs)
        source = expect(given.take("source_sentence")[1], str, "source_sentence")
        others, labels = read_texts(given.take("sentences")[1], "sentences")
        given.refuse_rest({})
        check_sizes([source], ["source_sentence"])
        work = Embedding(info, [source, *others], ["source_sentence", *labels], options)
        return DecodedWork(work, lambda: json_reply(work.similarities(dimensions)))
    (texts, labels), normalize = read_texts_or_ids(inputs, "inputs"), members.switch("normalize")
    work, is_list = Embedding(info, texts, labels, options), labels != ["inputs"]
    return DecodedWork(work, lambda: vectors_reply(work.vectors(dimensions, normalize), is_list))


def _rank_texts(inputs: Any, members: Members, info: ModelInfo) -> DecodedWork:
    if type(inputs) is dict and "text" not in inputs:
        decoded = ranking(given := Members(inputs), members, info, is_teis=False)
        given.refuse_rest({})
        return decoded
    if inputs is None and members.has("query"):
        return ranking(members, members, info, is_teis=False)
    return _classify_texts(inputs, members, info)


def _classify_texts(inputs: Any, members: Members, info: ModelInfo) -> DecodedWork:
    """The reply is a list of lists even for one text, as Hugging Face's clients expect."""
    texts, labels = read_texts_or_pairs(inputs, "inputs", type(inputs) in (str, dict))
    work = TextClassification(info, texts, labels, read_options(members))
    top_k, activation = members.count("top_k"), _activation(members, info)
    return DecodedWork(work, lambda: json_reply(work.ranked(top_k, activation)))


def _find_entities(inputs: Any, members: Members, info: ModelInfo) -> DecodedWork:
    texts, labels = read_texts(inputs, "inputs")
    strategy = members.word(STRATEGIES, "aggregation_strategy") or STRATEGIES[0]
    ignored = members.take("ignore_labels")[1]
    ignored = ["O"] if ignored is None else expect(ignored, list, "ignore_labels")
    ignored = {expect(label, str, "a member of ignore_labels") for label in ignored}
    work = EntityFinding(
        info, texts, labels, read_options(members), members.count("stride", least=0)
    )
    return DecodedWork(work, lambda: _each_or_only(work.entities(strategy, ignored), inputs))


def _classify_pictures(inputs: Any, members: Members, info: ModelInfo) -> DecodedWork:
    work, top_k = ImageClassification(info, _pictures(inputs, info)), members.count("top_k")
    activation = _activation(members, info)

    def encode() -> Reply:
        return _each_or_only(work.ranked(top_k or DEFAULT_TOP_K, activation), inputs)

    return DecodedWork(work, encode, work.pictures)


def _embed_pictures(inputs: Any, members: Members, info: ModelInfo) -> DecodedWork:
    work, normalize = ImageEmbedding(info, _pictures(inputs, info)), members.switch("normalize")
    is_list = type(inputs) is list
    return DecodedWork(work, lambda: vectors_reply(work.vectors(normalize), is_list), work.pictures)


def _detect_objects(inputs: Any, members: Members, info: ModelInfo) -> DecodedWork:
    work, threshold = ObjectDetection(info, _pictures(inputs, info)), members.share("threshold")
    iou = None if work.model.settings["iou"] is None else members.share("iou")
    return DecodedWork(
        work, lambda: _each_or_only(work.objects(threshold, iou), inputs), work.pictures
    )


def _activation(members: Members, info: ModelInfo) -> str | None:
    """What is left to apply of the one that the caller asks for."""
    wanted = members.word(_ACTIVATIONS, "function_to_apply")
    applied = info.signature.outputs[info.task.output_names[0]].last_operator.lower()
    if wanted is None or applied not in _ACTIVATIONS:
        return wanted
    if wanted not in (applied, "none"):
        raise InvalidInput(f"function_to_apply is {wanted}, and the graph has applied a {applied}")
    return "none"


def _pictures(inputs: Any, info: ModelInfo) -> Pictures:
    expected = "a picture: the body itself, a multipart upload, or base64"
    items, labels = one_or_several(inputs, "inputs", expected, type(inputs) in (str, dict, File))
    files = []
    for item, label in zip(items, labels, strict=True):
        item = item["b64"] if is_base64_object(item) else item
        if type(item) not in (str, File):
            raise InvalidInput(
                f"{label} is {shown(item)}; expected {expected}. "
                f"Numbers go to /v1/models/{info.name}:predict"
            )
        files.append(item if isinstance(item, File) else File(item.encode(), label))
    return Pictures(info, [each.content for each in files], [each.label for each in files])


def _each_or_only(answers: list[Any], inputs: Any) -> Reply:
    return json_reply(answers if type(inputs) is list else answers[0])


_READERS: dict[str, Callable[[Any, Members, ModelInfo], DecodedWork]] = {
    tasks.EMBEDDINGS: _embed_texts,
    tasks.RERANK: _rank_texts,
    tasks.TEXT_CLASSIFICATION: _classify_texts,
    tasks.TOKEN_CLASSIFICATION: _find_entities,
    tasks.IMAGE_CLASSIFICATION: _classify_pictures,
    tasks.IMAGE_EMBEDDINGS: _embed_pictures,
    tasks.OBJECT_DETECTION: _detect_objects,
}
