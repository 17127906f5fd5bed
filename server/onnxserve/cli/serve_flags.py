"""The flags of `onnxserve serve`."""

from pathlib import Path

from onnxserve.cli import values
from onnxserve.cli.flags import Flag
from onnxserve.core.sizes import parse_size_bytes as size


def _session_flag(key: str, metavar: str, meaning: str) -> Flag:
    """Checked as the config key is."""
    return Flag(key.replace("_", "-"), f"session.{key}", str, None, metavar, meaning)


# fmt: off
FLAGS = {
    "models": [
        Flag("demo", "demo", values.switch, "false", None,
             "serve the built-in iris classifier"),
        Flag("model-repository", "repositories", str, None, "FOLDER",
             "a folder of models, as in Triton; may be repeated",
             repeats=True, also=("model-store",)),
        Flag("poll-interval", "poll_interval_s", values.seconds, "2", "SECONDS",
             "the time between looks at the sources; 0 turns it off"),
        Flag("exit-on-error", "exit_on_error", values.switch, "false", None,
             "do not start if any model of a folder fails to load"),
        Flag("cache-dir", "cache_dir", Path, None, "FOLDER",
             "where private copies of models go (default: ~/.cache/onnxserve)"),
        Flag("max-cache-bytes", "max_cache_bytes", size, "2GiB", "SIZE",
             "past this, copies that are not in use are deleted"),
    ],
    "defaults for every model": [
        Flag("config", "config_path", Path, None, "FILE",
             "a YAML file of them; the flags below win over it"),
        Flag("batching", "batching.mode", str, None, "MODE",
             "auto, on or off; off gives bit-for-bit results (default: auto)"),
        _session_flag("execution_providers", "NAMES", "such as cuda,cpu"),
        _session_flag("intra_op_num_threads", "COUNT", "threads within one operator"),
        _session_flag("inter_op_num_threads", "COUNT", "threads across operators"),
        _session_flag("graph_optimization_level", "LEVEL", "disabled, basic, extended or all"),
        _session_flag("execution_mode", "MODE", "sequential or parallel"),
    ],
    "network": [
        Flag("address", "address", str, "127.0.0.1", "ADDRESS",
             "where both ports listen"),
        Flag("http-port", "http_port", values.port, "8001", "PORT",
             "the REST port; 0 picks a free one"),
        Flag("grpc-port", "grpc_port", values.port, "50051", "PORT",
             "the gRPC port; 0 picks a free one"),
        Flag("grpc-engine", "grpc_engine", values.one_of("grpcio", "h2corn"), "grpcio", "NAME",
             "grpcio, or h2corn, which is faster and needs the extra of that name"),
        Flag("workers", "workers", values.count_or_auto, "1", "COUNT",
             "server processes; auto is one for each core"),
        Flag("max-connection-age", "max_connection_age_s", values.seconds, "0", "SECONDS",
             "ask clients to reconnect after this long; 0 is never"),
    ],
    "access": [
        Flag("api-key", "api_keys", values.secret, None, "KEY",
             "require this bearer key; may be repeated", repeats=True),
        Flag("api-key-file", "api_key_files", values.secrets_file, None, "FILE",
             "the same, with one key on each line"),
        Flag("admin-token", "admin_tokens", values.secret, None, "TOKEN",
             "turn on load, unload and upload for this bearer token", repeats=True),
        Flag("admin-token-file", "admin_token_files", values.secrets_file, None, "FILE",
             "the same, from a file"),
        Flag("tls-cert", "tls_cert", Path, None, "FILE",
             "a PEM certificate chain, for TLS on both ports"),
        Flag("tls-key", "tls_key", Path, None, "FILE",
             "its private key"),
        Flag("tls-client-ca", "tls_client_ca", Path, None, "FILE",
             "require client certificates that this authority signed"),
        Flag("cors-origin", "cors_origins", str, None, "ORIGIN",
             "let pages from this origin call the server; may be repeated", repeats=True),
    ],
    "limits on size, for each worker": [
        Flag("max-request-bytes", "max_request_bytes", size, "64MiB", "SIZE",
             "the largest request, after decompression"),
        Flag("max-request-values", "max_request_values", values.positive_count, "8000000", "COUNT",
             "the most values in a request, outside raw data"),
        Flag("max-reply-bytes", "max_reply_bytes", size, "256MiB", "SIZE",
             "the largest outputs of one request"),
        Flag("max-upload-bytes", "max_upload_bytes", size, "2GiB", "SIZE",
             "the largest uploaded model"),
        Flag("max-header-bytes", "max_header_bytes", size, "64KiB", "SIZE",
             "the largest headers or call metadata"),
        Flag("max-buffered-bytes", "max_buffered_bytes", size, None, "SIZE",
             "all large requests in flight (default: 8 times --max-request-bytes)"),
        Flag("max-connections", "max_connections", values.positive_count, "4096", "COUNT",
             "open connections on each port"),
        Flag("max-grpc-calls", "max_grpc_calls", values.positive_count, "256", "COUNT",
             "gRPC calls whose request is still arriving; and, apart, open streams"),
        Flag("max-run-memory", "max_run_memory_bytes", size, None, "SIZE",
             "memory for runs (default: half of the worker's share of memory)"),
        Flag("max-worker-memory", "max_worker_memory_bytes", size, None, "SIZE",
             "past this a worker is replaced (default: nine tenths of its share)"),
    ],
    "limits on time": [
        Flag("request-timeout", "request_timeout_s", values.positive_seconds, "60", "SECONDS",
             "for a request to wait and run"),
        Flag("receive-timeout", "receive_timeout_s", values.positive_seconds, "60", "SECONDS",
             "for a request to arrive"),
        Flag("idle-timeout", "idle_timeout_s", values.positive_seconds, "75", "SECONDS",
             "for a connection to stay open without a request"),
        Flag("stuck-timeout", "stuck_timeout_s", values.positive_seconds, "30", "SECONDS",
             "before a silent worker, or one with an overdue run, is replaced"),
        Flag("drain-delay", "drain_delay_s", values.seconds, "0", "SECONDS",
             "of serving while not ready, after SIGTERM"),
        Flag("drain-timeout", "drain_timeout_s", values.seconds, "30", "SECONDS",
             "for work in flight to finish after that"),
    ],
    "logging": [
        Flag("log-level", "log_level", values.log_level, "info", "LEVEL",
             "verbose, info, warning, error or fatal"),
    ],
    "as in ONNX Runtime Server": [
        Flag("model-path", "model_path", Path, None, "FILE",
             "a model to serve; alone and without --model-name, it answers to every name"),
        Flag("model-name", "model_name", str, None, "NAME",
             "the name of that model (default: default)"),
        Flag("model-version", "model_version", values.version, "1", "NUMBER",
             "the version of that model"),
        Flag("num-http-threads", "pool.concurrency", values.positive_count, None, "COUNT",
             "runs at once for each model (default: the CPU budget)"),
    ],
}
# fmt: on
