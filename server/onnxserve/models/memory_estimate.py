"""What a loaded model holds, for `--max-model-memory`.

It is worked out and not measured, since requests and other models change the process's memory
during a load.
"""

from onnxserve.config.task_files import COPIED_TASK_FOLDER
from onnxserve.control.messages import Build
from onnxserve.runtime.pool import Pool
from onnxserve.schemas.model_file import all_nodes
from onnxserve.schemas.onnx_messages import onnx_pb

# Its signature, queue and statistics, and an empty session.
BASE_BYTES = 128 * 1024
_BYTES_PER_NODE = 6 * 1024
# Trees lie in a node's attributes, which the runtime keeps, and makes its own tables from.
_OUTLINE_FACTOR = 4
_TASK_FILE_FACTOR = 16  # A tokenizer's tables, against its JSON.


def task_bytes(build: Build) -> int:
    """Blocks."""
    files = (build.path.parent / COPIED_TASK_FOLDER).rglob("*")
    return _TASK_FILE_FACTOR * sum(each.stat().st_size for each in files)


def graph_bytes(build: Build, outline: onnx_pb.ModelProto, pool: Pool) -> int:
    """Blocks."""
    node_count = sum(1 for _ in all_nodes(outline))
    session_bytes = _OUTLINE_FACTOR * outline.ByteSize() + _BYTES_PER_NODE * node_count
    return BASE_BYTES + task_bytes(build) + len(pool.sessions) * (build.size_bytes + session_bytes)
