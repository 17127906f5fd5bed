"""The OpenAPI description of the routes that take text or pictures."""

from onnxserve.routes.openapi.shorthand import (
    ANY,
    BOOLEAN,
    BYTES,
    INTEGER,
    OBJECT,
    STRING,
    array,
    json_content,
    operation,
    record,
)

EMBEDDINGS = operation(
    "Text",
    "Embed texts, in OpenAI's format",
    json_content(
        record({"data": array(record({"index": INTEGER, "embedding": ANY})), "usage": OBJECT}),
        reply={
            "object": "list",
            "data": [{"object": "embedding", "index": 0, "embedding": [0.6, -0.8]}],
            "model": "all-MiniLM-L6-v2",
            "usage": {"prompt_tokens": 5, "total_tokens": 5},
        },
    ),
    json_content(
        record(
            {"input": {"anyOf": [STRING, array(STRING), array(INTEGER), array(array(INTEGER))]}},
            model=STRING,
            encoding_format={"enum": ["float", "base64"]},
            dimensions=INTEGER,
            normalize=BOOLEAN,
            prompt_name=STRING,
            input_type=STRING,
            truncate=BOOLEAN,
        ),
        request={"model": "all-MiniLM-L6-v2", "input": "Hello, world", "dimensions": 2},
    ),
)

RERANK = operation(
    "Text",
    "Order documents by how well they answer a query, with a cross-encoder",
    json_content(
        record({"results": array(record({"index": INTEGER, "relevance_score": ANY}))}),
        reply={"results": [{"index": 1, "relevance_score": 0.9}]},
    ),
    json_content(
        record(
            {"query": STRING, "documents": array({"anyOf": [STRING, record({"text": STRING})]})},
            model=STRING,
            top_n=INTEGER,
            return_documents=BOOLEAN,
            raw_scores=BOOLEAN,
            truncate=BOOLEAN,
        ),
        request={"query": "What is ONNX?", "documents": ["A stone", "A model format"], "top_n": 1},
    ),
)

_TEXTS = {"anyOf": [STRING, array(STRING)]}
_LABELS = [{"label": "POSITIVE", "score": 0.98}, {"label": "NEGATIVE", "score": 0.02}]

TASK = operation(
    "Tasks",
    "Do the model's task on text or pictures, in the forms of Hugging Face's inference API",
    json_content(array(ANY), reply=[_LABELS]),
    json_content(
        record({"inputs": ANY}, parameters=OBJECT),
        request={"inputs": "A fine film.", "parameters": {"top_k": 2}},
    )
    | {"image/*": BYTES, "multipart/form-data": {"schema": record({"file": BYTES["schema"]})}},
)

_TEI = "Text Embeddings Inference"
TEI_EMBED = operation(
    _TEI,
    "Embed texts",
    json_content(array(array(ANY)), reply=[[0.6, -0.8]]),
    json_content(
        record({"inputs": _TEXTS}, normalize=BOOLEAN, truncate=BOOLEAN, prompt_name=STRING),
        request={"inputs": "Hello, world"},
    ),
)
TEI_RERANK = operation(
    _TEI,
    "Order texts by how well they answer a query",
    json_content(
        array(record({"index": INTEGER, "score": ANY}, text=STRING)),
        reply=[{"index": 1, "score": 0.9}, {"index": 0, "score": 0.1}],
    ),
    json_content(
        record({"query": STRING, "texts": array(STRING)}, return_text=BOOLEAN, truncate=BOOLEAN),
        request={"query": "What is ONNX?", "texts": ["A stone", "A model format"]},
    ),
)
TEI_PREDICT = operation(
    _TEI,
    "Classify a text, a pair, or a list of lists of one or two texts",
    json_content(array(ANY), reply=_LABELS),
    json_content(
        record({"inputs": ANY}, raw_scores=BOOLEAN, truncate=BOOLEAN),
        request={"inputs": "A fine film."},
    ),
)
TEI_TOKENIZE = operation(
    _TEI,
    "Split texts into the model's tokens",
    json_content(
        array(array(record({"id": INTEGER, "text": STRING, "special": BOOLEAN}))),
        reply=[[{"id": 7592, "text": "Hello", "special": False, "start": 0, "stop": 5}]],
    ),
    json_content(
        record({"inputs": _TEXTS}, add_special_tokens=BOOLEAN),
        request={"inputs": "Hello", "add_special_tokens": False},
    ),
)
TEI_INFO = operation(
    _TEI,
    "Describe a model that takes text",
    json_content(
        record({"model_id": STRING, "max_input_length": INTEGER}),
        reply={"model_id": "all-MiniLM-L6-v2", "max_input_length": 256},
    ),
)
HEALTH = operation(
    _TEI, "Whether it is ready", json_content(record({"ready": BOOLEAN}), reply={"ready": True})
)
