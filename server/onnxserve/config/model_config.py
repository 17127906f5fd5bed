"""How one model is to be served. The supervisor reads and checks it, and workers carry it out.

A field that is made with `_key` is a key of config files, of their JSON Schema and of the
reference. Its type says what may be written for it.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import Field, dataclass, field, fields
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, NamedTuple

from onnxserve.config import checks
from onnxserve.config.checks import Expected, Named, Several, Size, Switch, Text, one_of
from onnxserve.config.pipelines import GRAPH, DeclaredInput, DeclaredOutput, WrittenStep
from onnxserve.config.provider_options import spelt_for
from onnxserve.config.state_config import StateEntry, TritonSequences

# The key under which a setting that names no input or output waits for the signature.
UNNAMED = ""
_PROVIDERS = {
    name.lower(): f"{name}ExecutionProvider"
    for name in (
        *("CPU", "CUDA", "Tensorrt", "NvTensorRTRTX", "OpenVINO", "Dnnl", "Xnnpack", "CoreML"),
        *("MIGraphX", "ROCM", "Dml", "QNN", "CANN", "VitisAI", "WebGpu"),
    )
}
GPU_PROVIDERS = frozenset(_PROVIDERS[name] for name in ("cuda", "tensorrt", "nvtensorrtrtx"))

EMBEDDINGS, RERANK = "embeddings", "rerank"
TEXT_CLASSIFICATION, TOKEN_CLASSIFICATION = "text-classification", "token-classification"
IMAGE_CLASSIFICATION, IMAGE_EMBEDDINGS = "image-classification", "image-embeddings"
OBJECT_DETECTION = "object-detection"
TEXT_TASKS = (EMBEDDINGS, RERANK, TEXT_CLASSIFICATION, TOKEN_CLASSIFICATION)
IMAGE_TASKS = (IMAGE_CLASSIFICATION, IMAGE_EMBEDDINGS, OBJECT_DETECTION)
NO_TASK = "none"
# Hugging Face's other names.
_TASK_SYNONYMS = {
    **dict.fromkeys(("feature-extraction", "sentence-similarity"), EMBEDDINGS),
    "text-ranking": RERANK,
    "sentiment-analysis": TEXT_CLASSIFICATION,
    "ner": TOKEN_CLASSIFICATION,
    "image-feature-extraction": IMAGE_EMBEDDINGS,
}
# In the order of Pillow's numbers, which preprocessor_config.json uses.
RESAMPLINGS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")


class Folder(NamedTuple):
    """Where a config file lies."""

    path: Path
    read_lines: Callable[[str], tuple[str, ...]] = lambda _: ()  # Of a file in it.
    read_bytes: Callable[[str], bytes] = lambda _: b""


def is_inner_path(text: str) -> bool:
    path = PurePosixPath(text)
    return bool(path.parts) and not (path.is_absolute() or ".." in path.parts or "\0" in text)


def _inner_path(value: Any) -> str:
    if not is_inner_path(text := checks.as_text(value)):
        raise checks.Refusal("a path inside the model's folder")
    return str(PurePosixPath(text))


def _short_name(provider: Any) -> str:
    return str(provider).lower().removesuffix("executionprovider")


def _provider(value: Any) -> dict[str, Any]:
    """The options may stand beside the name, or under `options`."""
    given = checks.by_name(value) if isinstance(value, dict) else {"name": value}
    name, nested = given.pop("name", None), given.pop("options", {})
    if isinstance(nested, dict):
        nested = {checks.snake_case(str(key)): each for key, each in (given | nested).items()}
        nested = spelt_for(_short_name(name), nested)
    return {"name": name, "options": nested}


def _versions(value: Any) -> dict[str, Any] | None:
    if isinstance(value, dict):
        return checks.known_keys(["latest"], value)
    if isinstance(value, list) and value:
        return {"specific": value}
    return {"latest": {}, "all": {"latest": None}}.get(str(value).lower())


def _labels(value: Any, folder: Folder) -> Any:
    if isinstance(value, str):
        return folder.read_lines(_inner_path(value))
    return value if isinstance(value, list) and value else None


def _labels_by_output(value: Any) -> Any:
    """`{0: cat, 1: dog}`, as in Hugging Face's `id2label`, is a list."""
    if isinstance(value, dict) and value and all(type(index) is int for index in value):
        return {UNNAMED: [value.get(index) for index in range(len(value))]}
    return _named_or_not(value)


def _named_or_not(value: Any) -> Any:
    return value if isinstance(value, dict) else {UNNAMED: value}


def _number(value: Any) -> float | None:
    """Also as a fraction, such as 1/255."""
    above, _, below = str(value).partition("/")
    try:
        return number if math.isfinite(number := float(above) / float(below or 1)) else None
    except ZeroDivisionError:
        return None


def _sides(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value, value]


def _key(default: Any, description: str, **more: Any) -> Any:
    """With `is_shared=False`, it depends on one model's files, and --config does not take it.

    A section may be written as the value of its key `short_for` alone.
    """
    metadata = {"description": description, **more}
    if default == {}:
        return field(default_factory=dict, metadata=metadata)
    return field(default=default, metadata=metadata)


# fmt: off
_InnerPath = Annotated[str, Expected("a path", _inner_path)]
_Library = Annotated[str, Expected(
    "a path", lambda it, folder: str(folder.path.absolute() / checks.as_text(it)), in_folder=True)]
# The runtime takes all options as text, and most switches as 1 and 0.
_Option = Annotated[Text, Expected("text", lambda it: int(it) if type(it) is bool else it)]
_Filler = Annotated[Any, Expected(
    "the number or text to pad this input with",
    holds=lambda value: isinstance(value, int | float | str), written=Text)]
_Label = Annotated[str | int, Expected(
    "text", lambda it: it if type(it) is int else checks.as_text(it), written=Text)]
_Labels = Annotated[tuple[_Label, ...], Expected(
    "a list of labels, or the name of a file with one on each line", _labels, checks.FIRST_ERROR,
    written=str | list[Text], in_folder=True)]
_AllLabels = Annotated[Named[_Labels], Expected(
    "labels", _labels_by_output, written=_Labels | Named[_Labels | Text])]
_Features = Annotated[tuple[Text, ...], Expected(
    "a list of different column names", lambda names: names if type(names) is list else None,
    checks.FIRST_ERROR | {"min_length": 1}, holds=lambda names: len(set(names)) == len(names))]
_AllFeatures = Annotated[Named[_Features], Expected(
    "features", _named_or_not, written=_Features | Named[_Features])]
_ProviderName = Annotated[Text, Expected(
    f"one of {', '.join(_PROVIDERS)}, or a full name",
    lambda name: _PROVIDERS.get(_short_name(name), name),
    holds=lambda name: name.endswith("ExecutionProvider"), choices=_PROVIDERS,
    written={"anyOf": [{"enum": [*_PROVIDERS]}, {"type": "string", "pattern": "Provider$"}]})]
_Positive = Annotated[int, checks.whole_number(1)]
Threads = Annotated[int, checks.whole_number(0, 1024)]
Runs = Annotated[int, checks.whole_number(1, 1024)]
_Severity = Annotated[int, checks.whole_number(0, 4)]
_Delay = Annotated[float, Expected(
    "a number from 0 to 10000", bounds={"strict": True, "ge": 0, "le": 10_000})]
_Seconds = Annotated[float, Expected(
    "a number of seconds above 0", bounds={"strict": True, "gt": 0, "le": 2e13})]
_Optimization = Annotated[str, one_of("disabled", "basic", "extended", "all", metavar="LEVEL")]
_ExecutionMode = Annotated[str, one_of("sequential", "parallel", metavar="MODE")]
_BatchingMode = Annotated[
    str, one_of("auto", "safe", "on", "off", true="on", false="off", metavar="MODE")
]
_Pooling = Annotated[str, one_of("mean", "first", "last", "max", "none", cls="first")]
_Activation = Annotated[str, one_of("softmax", "sigmoid", "none")]
_Task = Annotated[str, one_of(*TEXT_TASKS, *IMAGE_TASKS, NO_TASK, **_TASK_SYNONYMS)]
_Number = Annotated[float, Expected("a number", _number, written={"type": ["number", "string"]})]
_NotZero = Annotated[_Number, Expected("a number other than 0", holds=bool, written=_Number)]
_Share = Annotated[_Number, Expected(
    "a number from 0 to 1", holds=lambda it: 0 <= it <= 1, written=_Number)]
_Side = Annotated[int, checks.whole_number(1, 16384)]
_Sides = Annotated[tuple[_Side, ...], Expected(
    "a number of pixels, or [height, width]", _sides, checks.FIRST_ERROR,
    holds=lambda sides: len(sides) == 2, written=_Side | list[_Side])]
_Layout = Annotated[str, one_of("nchw", "nhwc", chw="nchw", hwc="nhwc")]
_Channels = Annotated[str, one_of("rgb", "bgr", "grey", gray="grey")]
_Fit = Annotated[str, one_of("stretch", "crop", "letterbox", "keep", "none")]
_Resampling = Annotated[str, one_of(*RESAMPLINGS, "opencv")]
_Boxes = Annotated[str, one_of("detr", "deformable-detr", "rt-detr", "yolo", "yolov5", "corners")]
_Placement = Annotated[str, one_of("auto", "worker", "process", metavar="PLACE")]
_Breaking = Annotated[str, one_of("warn", "hold")]
_Published = Annotated[str, one_of("samples", "categories")]
_Version = Annotated[int, checks.whole_number(0, 10**18)]


@dataclass(frozen=True, slots=True)
class Provider:
    name: _ProviderName  # onnxruntime's full name.
    options: Named[_Option] = field(default_factory=dict)


CPU_ONLY = (Provider(_PROVIDERS["cpu"]),)


@dataclass(frozen=True, slots=True)
class VersionPolicy:
    latest: _Positive | None = 1  # The highest so many; None is all of them.
    specific: tuple[_Version, ...] = ()  # If there are any, `latest` does not count.


_Provider = Annotated[Provider, Expected("a provider", _provider, written=_ProviderName | Provider)]
_Providers = Annotated[tuple[_Provider, ...], Expected(
    "one or more different providers",
    lambda it: [*map(str.strip, it.split(","))] if type(it) is str else checks.as_list(it),
    checks.FIRST_ERROR, holds=lambda it: 0 < len(it) == len({each.name for each in it}),
    written=str | Provider | list[_Provider], metavar="NAMES")]
_Versions = Annotated[VersionPolicy, Expected(
    "latest, all, {latest: N} or a list of versions", _versions,
    written=Literal["latest", "all"] | Mapping[Literal["latest"], _Positive] | list[_Version])]
# fmt: on


@dataclass(frozen=True, slots=True)
class SessionConfig:
    execution_providers: _Providers = _key(CPU_ONLY, "what runs the model, such as cuda,cpu")
    intra_op_num_threads: Threads = _key(0, "threads within one operator; 0 follows the CPU budget")
    inter_op_num_threads: Threads = _key(0, "threads across operators; 0 follows the CPU budget")
    graph_optimization_level: _Optimization = _key("all", "disabled, basic, extended or all")
    enable_cpu_mem_arena: Switch = _key(True, "without the arena, --max-run-memory does not apply")
    enable_mem_pattern: Switch | None = _key(
        None, "keep a memory plan for each input shape (default: only if the shapes are fixed)"
    )
    io_binding: Switch | None = _key(
        None, "bind inputs from a reused buffer (default: only on a GPU)"
    )
    execution_mode: _ExecutionMode = _key("sequential", "sequential or parallel")
    log_id: Text = _key("", "the session's name in onnxruntime's log")
    # Failures arrive as exceptions. Below 3, a loosely declared output warns on every run.
    log_severity_level: _Severity = _key(4, "0 (verbose) to 4 (fatal)")
    config_entries: Named[_Option] = _key({}, "free-form session config entries")
    custom_op_libraries: Several[_Library] = _key((), "paths, from this file's folder")


@dataclass(frozen=True, slots=True)
class PoolConfig:
    sessions: Runs | None = _key(None, "copies of the weights (default: one for each device)")
    concurrency: Runs | None = _key(None, "runs at once for each model (default: the CPU budget)")
    session_per_step: Switch | None = _key(
        None, "a session for each of batching.steps (default: for small CNNs on CUDA)"
    )
    device_ids: tuple[int, ...] = ()  # Empty is every GPU.
    # The counts of config.pbtxt's instance groups, or 0 without any. `concurrency` wins over them.
    runs_on_cpu: int = 0  # It becomes `concurrency` where the model is on no GPU.
    runs_on_every_gpu: int = 0
    runs_by_gpu: Mapping[int, int] = field(default_factory=dict)  # On top of those.

    def runs_on_gpu(self, device_id: int) -> int:
        return self.runs_on_every_gpu + self.runs_by_gpu.get(device_id, 0)


@dataclass(frozen=True, slots=True)
class QueueConfig:
    max_requests: _Positive = _key(1024, "requests that may wait")
    max_bytes: Size | None = _key(
        None, "inputs that wait or run (default: half of --max-buffered-bytes)"
    )


@dataclass(frozen=True, slots=True)
class BatchingConfig:
    mode: _BatchingMode = _key("auto", "auto, safe, on or off; off gives bit-for-bit results")
    max_rows: _Positive = _key(64, "the most rows in one batch")
    max_bytes: Size = _key(16 * 2**20, "the largest inputs of one batch")
    max_delay_ms: _Delay = _key(0, "how long a request may wait for others")
    steps: Several[_Positive] | None = _key(
        None, "the numbers of rows that batches are rounded to (default: powers of 2 on a GPU)"
    )
    pad: Named[_Filler] = _key({}, "without a mask, what to pad along axis 1, as {tokens: 0}")


@dataclass(frozen=True, slots=True)
class SequencesConfig:
    idle_timeout_s: _Seconds = _key(60, "how long a sequence lasts without a request")
    max_count: _Positive = _key(10_000, "sequences that may be open at once")
    max_bytes: Size | None = _key(
        None, "the states of all sequences (default: half of --max-buffered-bytes)"
    )
    drain_timeout_s: _Seconds = _key(3600, "how long a replaced version waits for its sequences")


@dataclass(frozen=True, slots=True)
class TextConfig:
    """None leaves it to the files beside the model, and then to a default."""

    output: Text | None = _key(None, "which output to use")
    pooling: _Pooling | None = _key(None, "mean, first, last, max or none, over the tokens")
    normalize: Switch | None = _key(None, "scale vectors to a length of 1")
    activation: _Activation | None = _key(None, "softmax, sigmoid or none, for the logits")
    max_length: _Positive | None = _key(None, "the most tokens in a text")
    truncate: Switch | None = _key(None, "cut longer texts instead of refusing them")
    prefix: Text | None = _key(None, "put before each text that chooses no prompt")
    prompts: Named[Text] = _key({}, "prefixes that a request may choose, by name")


@dataclass(frozen=True, slots=True)
class ImageConfig:
    """None leaves it to the files beside the model, and then to a default."""

    input: Text | None = _key(None, "which input takes the picture")
    layout: _Layout | None = _key(None, "nchw or nhwc")
    channels: _Channels | None = _key(None, "rgb, bgr or grey")
    size: _Sides | None = _key(None, "the height and width that the graph gets")
    fit: _Fit | None = _key(None, "stretch, crop, letterbox, keep or none")
    resize: _Sides | None = _key(None, "the size before the centre is cropped")
    max_side: _Side | None = _key(None, "for fit: keep, the most that the longer side may be")
    multiple_of: _Side | None = _key(None, "for keep and letterbox, what the sides are rounded to")
    resample: _Resampling | None = _key(None, "a filter of Pillow's, such as bicubic; or opencv")
    scale: _NotZero | None = _key(None, "what the values from 0 to 255 are multiplied by")
    mean: Several[_Number] | None = _key(None, "subtracted after scaling, for each channel")
    std: Several[_NotZero] | None = _key(None, "divided by after that, for each channel")
    max_pixels: _Positive | None = _key(None, "the most in one picture (default: 60 million)")
    output: Text | None = _key(None, "which output to use")
    activation: _Activation | None = _key(None, "softmax, sigmoid or none, for the logits")
    pooling: _Pooling | None = _key(None, "mean, first, last, max or none, over the patches")
    normalize: Switch | None = _key(None, "scale vectors to a length of 1")
    boxes: _Boxes | None = _key(
        None, "detr, deformable-detr, rt-detr, yolo, yolov5, or corners for boxes after NMS"
    )
    threshold: _Share | None = _key(None, "the score that a box must pass")
    iou: _Share | None = _key(None, "the overlap above which the weaker of two boxes goes")


@dataclass(frozen=True, slots=True)
class TritonTensor:
    """An entry of config.pbtxt. Its shapes leave out the batch axis, if there is one."""

    dims: tuple[int, ...]  # As callers see it.
    reshape: tuple[int, ...] | None = None  # As the graph does, where that differs.
    format: str = "FORMAT_NONE"
    element_name: str = ""  # Such as float32, if it has a data_type.
    is_optional: bool = False
    label_file: str = ""


@dataclass(frozen=True, slots=True)
class TritonWarmupInput:
    element_name: str
    dims: tuple[int, ...]  # Of one row, if the model has a batch axis.
    is_random: bool
    data_path: Path | None  # With neither, it is zeros.


@dataclass(frozen=True, slots=True)
class TritonWarmup:
    label: str  # How messages name it.
    batch_size: int
    count: int
    inputs: Mapping[str, TritonWarmupInput]


@dataclass(frozen=True, slots=True)
class ModelConfig:
    versions: _Versions = _key(VersionPolicy(), "latest, all, {latest: N} or a list")
    placement: _Placement = _key("auto", "auto, worker (a copy in each) or process (one, apart)")
    breaking_changes: _Breaking = _key("warn", "warn of, or hold, a version that breaks callers")
    allow_shadow: Switch = _key(False, "let a model that may have side effects be a shadow")
    pinned: Switch = _key(False, "with --load on-demand, keep it loaded", is_shared=False)
    session: SessionConfig = _key(SessionConfig(), "onnxruntime's session options")
    pool: PoolConfig = _key(PoolConfig(), "how many sessions there are, and runs at once")
    queue: QueueConfig = _key(QueueConfig(), "how much may wait")
    batching: BatchingConfig = _key(BatchingConfig(), "how requests are batched", short_for="mode")
    state: Named[StateEntry] = _key(
        {}, "each input that carries state, and the output that feeds it", is_shared=False
    )
    sequences: SequencesConfig = _key(SequencesConfig(), "limits for a model with state")
    warmup: Switch = _key(True, "run the model before it serves")
    text: TextConfig = _key(TextConfig(), "for a model that takes text")
    task: _Task | None = _key(
        None, "its task, or none, where its files do not say", is_shared=False
    )
    image: ImageConfig = _key(ImageConfig(), "for a model that takes pictures", is_shared=False)
    publish: Several[_Published] = _key((), "which of samples and categories callers may see")
    file: _InnerPath | None = _key(None, "which file is the model", is_shared=False)
    samples: Several[Any] = _key((), "requests in plain JSON, to warm up with", is_shared=False)
    labels: _AllLabels = _key({}, "the names of the classes, or their file", is_shared=False)
    defaults: Named[Any] = _key({}, "values for inputs and features left out", is_shared=False)
    aliases: Named[Text] = _key({}, "other names for inputs, as {town: city}", is_shared=False)
    features: _AllFeatures = _key(
        {}, "the names of the columns, as a list or by input", is_shared=False
    )
    inputs: Named[DeclaredInput] = _key(
        {}, "the inputs of a Python model or an ensemble, with their types", is_shared=False
    )
    outputs: Named[DeclaredOutput] = _key({}, "its outputs, likewise", is_shared=False)
    ensemble: Several[WrittenStep] = _key(
        (), "its steps, each with model, inputs, outputs and perhaps version", is_shared=False
    )
    kind: str = GRAPH  # The repository tells, from the config and the files that are there.
    default_text: TextConfig = TextConfig()  # The server's, which many models have no use for.
    # Only a config.pbtxt sets these.
    max_batch_size: int = 0
    triton_inputs: Mapping[str, TritonTensor] = field(default_factory=dict)
    triton_outputs: Mapping[str, TritonTensor] = field(default_factory=dict)
    triton_document: Mapping[str, Any] = field(default_factory=dict)  # For its Python code.
    triton_name: str = ""
    triton_sequences: TritonSequences | None = None
    triton_parameters: Mapping[str, str] = field(default_factory=dict)
    triton_batch_sizes: tuple[int, ...] | None = None  # Preferred; None without dynamic_batching.
    triton_warmups: tuple[TritonWarmup, ...] = ()

    @property
    def has_state(self) -> bool:
        return bool(self.state or self.triton_sequences)

    @property
    def is_on_gpu(self) -> bool:
        return any(each.name in GPU_PROVIDERS for each in self.session.execution_providers)


def keys_of(section: Any) -> dict[str, Field[Any]]:
    return {each.name: each for each in fields(section) if each.metadata}
