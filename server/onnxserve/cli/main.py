"""The `onnxserve` command."""

import argparse
import gc
import importlib
import os
import signal
import subprocess
import sys
from typing import NoReturn

from onnxserve import __version__
from onnxserve.core.errors import CommandFailed, printable

# Each is a module of this package, imported only when it is used.
_SUBCOMMANDS = {
    "serve": "serve ONNX models over REST and gRPC; the default",
    "inspect": "show a model's inputs and outputs, and a request that works",
    "check": "load everything as `serve` would, and report each problem",
    "predict": "send a file to a running server",
    "bench": "find how many requests a second a model carries, and with which settings",
    "release": "show, change or roll back which versions of a model answer",
}
_NOT_ON_WINDOWS = (
    "it needs Linux. On Windows, install it inside WSL (`wsl --install`), or run its image: "
    "`docker compose up` in the repository"
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise CommandFailed(f"{message}; see `{self.prog} --help`")


class _ShowVersion(argparse.Action):
    def __call__(self, *_: object, **__: object) -> NoReturn:
        print(f"onnxserve {__version__}", flush=True)
        sys.exit(subprocess.call([sys.executable, "-P", "-m", "onnxserve.runtime"]))


def main() -> None:
    if os.name == "nt":
        sys.exit(f"onnxserve: {_NOT_ON_WINDOWS}")
    words = sys.argv[1:]
    if words[:1] == ["help"] and not os.path.lexists("help"):
        words = [*words[1:2], "--help"]
    if words == ["--version"]:  # Without the time that importing a subcommand takes.
        _ShowVersion([], "")()
    # ONNX Runtime Server's command lines have no subcommand.
    is_named = bool(words) and words[0] in _SUBCOMMANDS
    name = words.pop(0) if is_named else "serve"
    gc.disable()  # Imports make no garbage, and looking for it takes a tenth of their time.
    subcommand = importlib.import_module(f"onnxserve.cli.{name}")
    gc.enable()
    listing = "\n".join(["commands:", *(f"  {key:9}{text}" for key, text in _SUBCOMMANDS.items())])
    parser = _Parser(
        prog=f"onnxserve {name}",
        usage=f"%(prog)s {subcommand.USAGE}",
        description=_SUBCOMMANDS[name] if is_named else listing,
        epilog=subcommand.EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        # An abbreviation that works today would break when a flag is added.
        allow_abbrev=False,
    )
    parser.add_argument(
        "--version",
        action=_ShowVersion,
        nargs=0,
        help="show it, with onnxruntime's and its providers",
    )
    subcommand.add_arguments(parser)
    try:
        subcommand.run(parser.parse_intermixed_args(words))
    except CommandFailed as error:
        sys.exit(f"onnxserve: {printable(str(error))}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:  # As under `| head`. A normal exit would try to flush again.
        os._exit(128 + signal.SIGPIPE)
