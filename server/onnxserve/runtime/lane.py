"""A slot of a pool that has more than a session: a buffer, a GPU, or a session for each step."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from onnxserve.core.errors import GpuFailed, GpuLost, Unavailable
from onnxserve.core.tensors import Array, Value
from onnxserve.runtime.session import RunControl, Session
from onnxserve.runtime.staging import Room, Staging


class Lane:
    """For one thread at a time."""

    def __init__(
        self, session: Session, staging: Staging | None, step_sessions: Mapping[int, Session]
    ) -> None:
        """`step_sessions` are by the rows of a run. The pool adds to them."""
        self.gpu = session.gpu
        self.on_gpu_lost: Callable[[], None] = lambda: None  # It need not return.
        self.last_fault: GpuFailed | None = None
        self.warm_rows: set[int] = set()  # The sizes of the server's own runs here.
        self._session = session
        self._staging = staging
        self._step_sessions = step_sessions

    def require_usable(self) -> None:
        """Comes before each run: another lane's, of any model, may have lost the GPU."""
        if self.gpu and self.gpu.lost_for:
            self.on_gpu_lost()
            raise Unavailable("the GPU has failed, and the process that uses it is being replaced")

    def arrays_for(self, rooms: Mapping[str, Room]) -> dict[str, Array]:
        """To fill and hand to `run`, which then copies nothing more on the host."""
        staged = self._staging and self._staging.lay_out(rooms)
        return staged or {name: np.empty(*room) for name, room in rooms.items()}

    def run(
        self,
        inputs: Mapping[str, Value],
        output_names: Sequence[str],
        control: RunControl,
        rows: int,
    ) -> dict[str, Value]:
        """As `Session.run`. `rows` is 0 for inputs that could not be merged."""
        session, staging = self._step_sessions.get(rows, self._session), self._staging
        if staging and not (session.can_bind(output_names) and _stage(staging, inputs)):
            if inputs is staging.arrays:  # An output may be one of them, and outlive this run.
                inputs = {name: array.copy() for name, array in staging.arrays.items()}
            staging = None
        try:
            return session.run(inputs, output_names, control, staging)
        except GpuFailed as fault:
            self.last_fault = type(fault)(str(fault))
            if isinstance(fault, GpuLost):
                self.on_gpu_lost()
            raise

    def close(self) -> None:
        if self._staging:
            self._staging.close()


def _stage(staging: Staging, inputs: Mapping[str, Value]) -> bool:
    """Whether the inputs are in the buffer now."""
    if inputs is staging.arrays:
        return bool(inputs)
    arrays = {name: value for name, value in inputs.items() if isinstance(value, np.ndarray)}
    rooms = {name: Room(array.shape, array.dtype) for name, array in arrays.items()}
    if len(arrays) < len(inputs) or not (staged := staging.lay_out(rooms)):
        return False
    for name, array in arrays.items():
        staged[name][...] = array
    return True
