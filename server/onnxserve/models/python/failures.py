"""What callers and the operator are told when a model's code raises."""

import logging
import traceback
from pathlib import Path

from onnxserve.core import errors
from onnxserve.core.errors import LoadFailed, ModelFailed, NotFound, ServeError

log = logging.getLogger(__name__)


class Missing(AttributeError):
    """A part of Triton's interface that is not there. The message names it."""


def failure_of(error: BaseException, model_name: str, is_logged: bool = True) -> ServeError:
    """Only the server's own errors keep their message. Any other may hold another caller's data."""
    if isinstance(error, ServeError):
        # No class of the model's may reach another process.
        kind = next(each for each in type(error).__mro__ if each.__module__ == errors.__name__)
        # A 404 would say that this model is the one that is not there.
        is_fault = issubclass(kind, NotFound) or kind is ServeError
        failure: ServeError = ModelFailed(str(error)) if is_fault else kind(str(error))
        return failure
    if is_logged:
        log.error("the code of model '%s' failed", model_name, exc_info=error)
    if isinstance(error, Missing):
        return ModelFailed(str(error))
    return ModelFailed(f"the model's code raised {type(error).__name__}; the log has the traceback")


def load_failure_of(error: BaseException, model_name: str, folder: Path) -> LoadFailed:
    if isinstance(error, LoadFailed):
        return error
    log.error("the code of model '%s' did not load", model_name, exc_info=error)
    text = " ".join(str(error).split())
    if isinstance(error, Missing | ModuleNotFoundError | ModelFailed):
        return LoadFailed(f"its code cannot run here: {text}")
    frames = traceback.extract_tb(error.__traceback__)
    own = [each for each in frames if Path(each.filename).is_relative_to(folder)]
    where = f" in {Path(own[-1].filename).name}, line {own[-1].lineno}" if own else ""
    return LoadFailed(f"its code raised {type(error).__name__}{where}: {text}")
