"""The server's settings, each with its flag. They are frozen once they have been read."""

import ipaddress
import re
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

from onnxserve.config import checks
from onnxserve.config.checks import Expected, Refusal, Size, one_of, whole_number
from onnxserve.config.flags import flag_group, flags_of, key_flag
from onnxserve.config.text_files import decode_text, why_not_text
from onnxserve.core.errors import StartupFailed
from onnxserve.core.names import parse_version

_KIB, _MIB, _GIB = 2**10, 2**20, 2**30
_HOST = re.compile(r"(\*|(?:\*\.)?[\w-]+(?:\.[\w-]+)*|\[[0-9a-f:.]+\])\.?(?::\d+)?", re.ASCII)
_SWITCH_WORDS = checks.SWITCH_WORDS | {"1": True, "0": False}
_KEY_FILE = "a readable file with one or more keys, each on a line"


def _secret(text: str) -> str:
    # `docker --env-file` keeps quotes, and Kubernetes keeps a reference that it cannot resolve.
    if re.fullmatch(r"\"\"|''|\$\{\w+\}|\$\(\w+\)", text):
        raise Refusal("a secret, and not empty quotes or the name of a variable")
    if not re.fullmatch("[!-~]+", text):
        raise Refusal("printable ASCII without spaces, which is what a header can carry")
    return text


@dataclass(frozen=True, slots=True)
class Secrets:
    """What a file held when it was read."""

    path: Path
    keys: tuple[str, ...] = field(repr=False)


@dataclass(frozen=True, slots=True)
class KeyFile:
    """The server follows it as it changes."""

    setting: str  # Which its keys are part of.
    path: Path
    other_keys: tuple[str, ...] = field(repr=False)  # From flags or variables.


def read_secrets(path: str | Path) -> Secrets:
    """Raises Refusal unless all of the file can be used. Its words quote nothing."""
    try:
        lines = [line.strip() for line in decode_text(Path(path).read_bytes()).splitlines()]
    except OSError as error:
        raise Refusal(f"{_KEY_FILE}, but it cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise Refusal(f"{_KEY_FILE}, but it {why_not_text(error)}") from None
    keys = []
    for number, line in enumerate(lines, start=1):
        try:
            keys += [] if line[:1] in ("", "#") else [_secret(line)]
        except Refusal as refusal:
            raise Refusal(f"{_KEY_FILE}, but line {number} must be {refusal.text}") from None
    if not keys:
        raise Refusal(f"{_KEY_FILE}, but it has none")
    return Secrets(Path(path), tuple(keys))


def _seconds(value: Any) -> float:
    return float(str(value).removesuffix("s"))


def _networks(text: str) -> tuple[Any, ...]:
    listed = ["0.0.0.0/0,::/0" if each.strip() == "*" else each for each in str(text).split(",")]
    return tuple(ipaddress.ip_network(each.strip()) for each in ",".join(listed).split(","))


# fmt: off
Switch = Annotated[bool, Expected(
    "true or false", lambda value: _SWITCH_WORDS.get(str(value).lower()), metavar="")]
Name = Annotated[str, Expected("text")]
AnyPath = Annotated[Path, Expected("a path", metavar="FOLDER")]
# An empty path would mean the current folder.
File = Annotated[Path, Expected(
    "the path of a file", lambda path: path if str(path).strip() else None, metavar="FILE")]
_Folder = Annotated[Path, Expected(
    "the path of a folder", lambda path: path if str(path).strip() else None, metavar="FOLDER")]
Port = Annotated[int, whole_number(0, 65535, "PORT")]
Count = Annotated[int, whole_number(1, 2**63 - 1)]
CountOrAuto = Annotated[int | None, Expected(
    "auto, or a whole number of 1 or more",
    lambda value: None if str(value).lower() == "auto" else checks.as_whole(value),
    holds=lambda count: count is None or count > 0, metavar="COUNT")]
Seconds = Annotated[float, Expected(
    "a number of seconds, 0 or more", _seconds, {"ge": 0, "lt": 1e9}, metavar="SECONDS")]
Timeout = Annotated[float, Expected(
    "a number of seconds greater than 0", _seconds, {"gt": 0, "lt": 1e9}, metavar="SECONDS")]
Version = Annotated[int, Expected(
    "digits, since a URL can name no other version", lambda value: parse_version(str(value)),
    metavar="NUMBER")]
Route = Annotated[str, Expected(
    "a path that starts with /, of letters, digits and ._/:@~-",
    holds=re.compile(r"/[\w./:@~-]*").fullmatch, metavar="PATH")]
_Prefix = Annotated[str, Expected(
    "a path such as /ml, of letters, digits and ._:@~-", lambda path: str(path).removesuffix("/"),
    holds=re.compile(r"(/(?!\.\.?(/|$))[\w.:@~-]+)*", re.ASCII).fullmatch, metavar="PATH")]
_Networks = Annotated[Any, Expected(
    "addresses or networks such as 127.0.0.1,10.0.0.0/8; or *", _networks, metavar="ADDRESSES")]
_Share = Annotated[float, Expected(
    "a number from 0 to 1", bounds={"ge": 0, "le": 1}, metavar="SHARE")]
# A port is dropped: whoever has a name has all of its ports.
Host = Annotated[str, Expected(
    "a name such as models.example.com or *.example.com, with no scheme; or *",
    lambda name: (match := _HOST.fullmatch(str.lower(name))) and match[1])]
Secret = Annotated[str, Expected("a secret", _secret, metavar="KEY")]
SecretsFile = Annotated[Any, Expected(_KEY_FILE, read_secrets, metavar="FILE")]
_LogLevel = Annotated[str, one_of("verbose", "info", "warning", "error", "fatal", metavar="LEVEL")]
_LogFormat = Annotated[str, one_of("auto", "text", "json", metavar="FORMAT")]
_Load = Annotated[str, one_of("all", "on-demand", metavar="WHEN")]
_ControlMode = Annotated[str, one_of("none", "poll", "explicit", metavar="MODE")]
_OnOrOff = Annotated[str, one_of("on", "off")]
_GrpcEngine = Annotated[str, one_of("nghttp2", "grpcio")]

_models = flag_group("models")
_defaults = flag_group("defaults for every model")
_network = flag_group("network")
_access = flag_group("access")
_size = flag_group("limits on size, for each worker")
_time = flag_group("limits on time")
_logs = flag_group("logs, metrics and traces")
_hosting = flag_group("containers and hosting services")
_ort = flag_group("as in ONNX Runtime Server")


@dataclass(frozen=True, slots=True)
class Settings:
    sources: tuple[str, ...] = ()
    key_files: tuple[KeyFile, ...] = ()
    demo: Switch = _models(False, "serve the built-in iris classifier")
    repositories: tuple[Name, ...] = _models(
        (), "a folder or bucket of models, as in Triton", "model-repository", also=("model-store",),
        metavar="FOLDER")
    load: _Load = _models("all", "all at start-up, or on-demand: each at its first request")
    max_model_memory_bytes: Size | None = _models(
        None, "with on-demand, idle models are unloaded to stay within this (default: two fifths "
        "of the memory limit)", "max-model-memory")
    model_control_mode: _ControlMode = _models(
        "poll", "as in Triton: poll, none (no polling), or explicit (only what is asked for loads)")
    startup_models: tuple[Name, ...] = _models(
        (), "with explicit or on-demand, load this model at start-up and keep it; * is all",
        "load-model", metavar="NAME")
    poll_interval_s: Seconds = _models(
        2.0, "the time between looks at the sources; 0 turns it off",
        also=("repository-poll-secs",))
    bucket_poll_interval_s: Seconds | None = _models(
        None, "the same for buckets (default: 15 times --poll-interval)")
    bucket_quiet_time_s: Seconds = _models(
        5.0, "how long a model in a bucket must stay unchanged before a change counts")
    bucket_checksums: _OnOrOff = _models(
        "on", "check downloads against their ETags; off for a server whose ETags are not MD5 sums")
    exit_on_error: Switch = _models(False, "do not start if any model of a folder fails to load")
    allow_python: Switch = _models(False, "run the model.py files of models; that code is trusted")
    has_strict_readiness: Switch = _models(
        False, "after a start, stay not ready for as long as any model fails to load")
    cache_dir: AnyPath | None = _models(
        None, "where private copies of models go (default: ~/.cache/onnxserve)")
    max_cache_bytes: Size = _models(2 * _GIB, "past this, copies that are not in use are deleted")

    config_path: File | None = _defaults(
        None, "a YAML file of them; the flags below win over it", "config")
    batching: Any = key_flag(_defaults, "batching.mode")
    placement: Any = key_flag(_defaults, "placement")
    execution_providers: Any = key_flag(_defaults, "session.execution_providers")
    intra_op_num_threads: Any = key_flag(_defaults, "session.intra_op_num_threads")
    inter_op_num_threads: Any = key_flag(_defaults, "session.inter_op_num_threads")
    graph_optimization_level: Any = key_flag(_defaults, "session.graph_optimization_level")
    execution_mode: Any = key_flag(_defaults, "session.execution_mode")

    address: Name = _network("127.0.0.1", "where both ports listen", metavar="ADDRESS")
    http_port: Port = _network(8001, "the REST port; 0 picks a free one, which is printed")
    grpc_port: Port = _network(50051, "the gRPC port; likewise")
    grpc_engine: _GrpcEngine = _network(
        "nghttp2" if find_spec("ngh2") else "grpcio",
        "nghttp2, or grpcio, which is the default where the package ngh2 has no wheel")
    workers: CountOrAuto = _network(1, "server processes; auto is one for each core")  # As None.
    max_connection_age_s: Seconds = _network(
        0.0, "ask clients to reconnect after this long; 0 is never")
    root_path: _Prefix = _network("", "the prefix under which a proxy offers the REST port")
    trusted_proxies: tuple[_Networks, ...] = _network(
        (), "believe X-Forwarded-For from these addresses or networks, or from * (any)",
        "forwarded-allow-ips")

    api_keys: tuple[Secret, ...] = _access((), "require this bearer key", "api-key", is_secret=True)
    api_key_file: SecretsFile = _access(None, "the same, with one key on each line")
    admin_tokens: tuple[Secret, ...] = _access(
        (), "turn on load, unload, upload and delete for this bearer token", "admin-token",
        metavar="TOKEN", is_secret=True)
    admin_token_file: SecretsFile = _access(None, "the same, from a file")
    tls_cert: File | None = _access(None, "a PEM certificate chain, for TLS on both ports")
    tls_key: File | None = _access(None, "its private key")
    tls_client_ca: File | None = _access(
        None, "require client certificates that this authority signed")
    cors_origins: tuple[Name, ...] = _access(
        (), "let pages from this origin call the server", "cors-origin", metavar="ORIGIN")
    allowed_hosts: tuple[Host, ...] = _access(  # In lower case, with no port. `*` is any text.
        (), "a name, other than loopback's, that a server without a key answers to", "allowed-host")

    max_request_bytes: Size = _size(64 * _MIB, "the largest request, after decompression")
    max_request_values: Count = _size(8_000_000, "the most values in a request, outside raw data")
    max_reply_bytes: Size = _size(256 * _MIB, "the largest outputs of one request")
    max_upload_bytes: Size = _size(2 * _GIB, "the largest uploaded model, also once unpacked")
    max_header_bytes: Size = _size(64 * _KIB, "the largest headers or call metadata")
    max_buffered_bytes: Size | None = _size(
        None, "all large requests in flight (default: 8 requests' worth, at least 64 MiB, "
        "and at most a quarter of the worker's memory limit)")
    max_connections: Count = _size(4096, "open connections on each port")
    max_grpc_calls: Count = _size(
        256, "gRPC requests that may be arriving at once; as many streams may be open")
    max_run_memory_bytes: Size | None = _size(
        None, "memory for runs (default: half of the worker's share of memory)", "max-run-memory")
    max_worker_memory_bytes: Size | None = _size(
        None, "past this a worker is replaced (default: nine tenths of its share)",
        "max-worker-memory")

    request_timeout_s: Timeout = _time(60.0, "for a request to wait and run")
    receive_timeout_s: Timeout = _time(60.0, "for a request to arrive")
    idle_timeout_s: Timeout = _time(75.0, "for a connection to stay open without a request")
    stuck_timeout_s: Timeout = _time(
        30.0, "before a silent worker, or one with an overdue run, is replaced")
    drain_delay_s: Seconds = _time(0.0, "of serving while not ready, after SIGTERM")
    drain_timeout_s: Seconds = _time(30.0, "for work in flight to finish after that")

    log_level: _LogLevel = _logs("info", "verbose, info, warning, error or fatal")
    log_format: _LogFormat = _logs("auto", "text or json; auto is text on a terminal")
    has_access_log: Switch = _logs(False, "log a line for each request")
    has_triton_metrics: Switch = _logs(False, "add Triton's nv_inference_* names to /metrics")
    has_tracing: Switch = _logs(
        False, "send OpenTelemetry spans to OTEL_EXPORTER_OTLP_ENDPOINT; needs the extra `tracing`")
    payload_log: _Folder | None = _logs(None, "write requests and replies here, as JSON lines")
    payload_log_rate: _Share = _logs(1.0, "the share of requests that it takes")
    max_payload_log_bytes: Size = _logs(_GIB, "past this, its oldest files are deleted")

    is_container: Switch = _hosting(
        False, "follow the conventions of the image, SageMaker, Vertex AI and Azure ML")
    default_model: Name | None = _hosting(None, "the model for requests that name none")
    health_route: Route | None = _hosting(None, "one more path that answers as /ping does")
    predict_route: Route | None = _hosting(None, "one more path that answers as /invocations does")

    model_path: AnyPath | None = _ort(
        None, "a model to serve; alone and without --model-name, it answers to every name",
        metavar="FILE")
    model_name: Name | None = _ort(None, "the name of that model (default: default)")
    model_version: Version = _ort(1, "the version of that model, in digits")
    num_http_threads: Any = key_flag(_ort, "pool.concurrency")
    # fmt: on

    def __post_init__(self) -> None:
        for name in ("api_key", "admin_token"):  # The keys of a file move to the others.
            if secrets := getattr(self, f"{name}_file"):
                file = KeyFile(f"{name}s", secrets.path, getattr(self, f"{name}s"))
                object.__setattr__(self, "key_files", (*self.key_files, file))
                object.__setattr__(self, file.setting, file.other_keys + secrets.keys)
                object.__setattr__(self, f"{name}_file", None)
        if self.model_name and not self.model_path:
            raise StartupFailed("--model-name names the model of --model-path; or use NAME=FILE")
        self._check_loading()
        if self.max_buffered_bytes and self.max_buffered_bytes < self.max_request_bytes:
            raise StartupFailed("--max-buffered-bytes must be at least --max-request-bytes")

    def _check_loading(self) -> None:
        if self.is_on_demand and self.is_explicit:
            raise StartupFailed(
                "--load on-demand loads a model at its first request, and --model-control-mode "
                "explicit only when told to; choose one"
            )
        if self.max_model_memory_bytes and not self.is_on_demand:
            raise StartupFailed("--max-model-memory needs --load on-demand")
        if self.startup_models and not (self.is_on_demand or self.is_explicit):
            raise StartupFailed(
                "--load-model needs --model-control-mode explicit or --load on-demand"
            )
        if "*" in self.startup_models and len(self.startup_models) > 1:
            raise StartupFailed("--load-model '*' means every model, so give no other")

    @property
    def is_on_demand(self) -> bool:
        return self.load == "on-demand"

    @property
    def is_explicit(self) -> bool:
        return self.model_control_mode == "explicit"

    @property
    def model_defaults(self) -> dict[str, Any]:
        """From flags, checked, and nested as in a config file. They win over --config."""
        layer: dict[str, Any] = {}
        for flag in flags_of(self):
            if flag.key and (value := getattr(self, flag.setting)) is not None:
                section, _, key = flag.key.rpartition(".")
                (layer.setdefault(section, {}) if section else layer)[key] = value
        return layer

    @property
    def bucket_interval_s(self) -> float:
        """Each listing of a bucket costs money."""
        own_s = self.bucket_poll_interval_s
        return 15 * self.poll_interval_s if own_s is None else own_s

    @property
    def any_name_matches(self) -> bool:
        """ONNX Runtime Server's manual promised that its one model answers to every URL."""
        others = self.model_name or self.sources or self.repositories or self.demo
        return bool(self.model_path) and not others

    def buffer_bytes_within(self, worker_memory_bytes: int) -> int:
        return self.max_buffered_bytes or min(
            max(8 * self.max_request_bytes, 64 * _MIB),
            max(worker_memory_bytes // 4, self.max_request_bytes),
        )
