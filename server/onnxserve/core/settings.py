"""The server's settings, frozen once the command line has been read."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, slots=True)
class Settings:
    sources: tuple[str, ...]
    demo: bool
    model_path: Path | None
    model_name: str | None
    model_version: int
    address: str
    http_port: int
    grpc_port: int
    max_request_bytes: int
    request_timeout_s: float
    drain_timeout_s: float
    concurrency: int | None
    log_level: str

    @property
    def any_name_matches(self) -> bool:
        """ONNX Runtime Server's manual promised that its one model answers to every URL."""
        return bool(self.model_path) and not (self.model_name or self.sources or self.demo)
