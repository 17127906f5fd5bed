"""The serving parts in the test's own process, and requests that come to them over no transport."""

import asyncio
import contextlib
import json

from onnxserve.config.settings import Settings
from onnxserve.control import messages as control
from onnxserve.flow.permit import Permit
from onnxserve.flow.request import Request
from onnxserve.wiring import Owner, Wiring


@contextlib.asynccontextmanager
async def serving(path, config, **settings):
    """Its one model is named `only`. Every lease and permit must have ended afterwards."""
    reports = []
    owner = Owner(reports.append, None, memoryview(bytearray(8192)).cast("q"), path.parent)
    engine = Wiring(Settings(**settings), control.Resources(1, 2**32, 2**31, False), owner)
    build = control.Build(1, "only", 1, path, config)
    status = control.VersionStatus("only", 1, control.State.READY)
    reconciling, free_bytes = asyncio.create_task(engine.reconciler.run()), engine.budget.free_bytes
    engine.want(control.Changes({"only": control.Entry((build,), (), (status,))}, is_ready=True))
    async with asyncio.timeout(60):
        await engine.reconciler.has_caught_up.wait()
        assert type(reports[-1]) is control.Loaded, reports
        yield engine
        assert engine.budget.free_bytes == free_bytes
        reconciling.cancel()
        engine.want(control.Changes({"only": control.NO_ENTRY}, is_ready=False))
        others = asyncio.all_tasks() - {asyncio.current_task(), reconciling}
        await asyncio.gather(*others)  # Closing the model is one of them.


class Call(Request):
    """Submitted when it is made. `ended` gives the reply's JSON, or the error."""

    def __init__(self, engine, codec, document):
        super().__init__(Permit(engine.budget), {})
        self.codec, self.body = codec, json.dumps(document).encode()
        self.ended = asyncio.get_running_loop().create_future()
        engine.flow.submit(self)

    def answer(self, reply):
        self._end(json.loads(reply.body))

    def refuse(self, error):
        self._end(error)

    def _end(self, outcome):
        self.permit.release()
        self.ended.set_result(outcome)
