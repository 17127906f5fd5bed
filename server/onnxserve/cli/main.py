"""The `onnxserve` command."""

import argparse
import importlib
import signal
import sys
from typing import NoReturn

from onnxserve import __version__
from onnxserve.core.errors import StartupFailed, printable

# Each is a module of this package, imported only when it is used.
_SUBCOMMANDS = ("serve",)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartupFailed(f"{message}; see `{self.prog} --help`")


def main() -> None:
    words = sys.argv[1:]
    # ONNX Runtime Server's command lines have no subcommand.
    name = words.pop(0) if words and words[0] in _SUBCOMMANDS else "serve"
    subcommand = importlib.import_module(f"onnxserve.cli.{name}")
    parser = _Parser(
        prog=f"onnxserve {name}",
        usage="%(prog)s [SOURCE ...] [flags]",
        description=subcommand.SUMMARY,
        epilog=subcommand.EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        # An abbreviation that works today would break when a flag is added.
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"onnxserve {__version__}")
    subcommand.add_arguments(parser)
    try:
        subcommand.run(parser.parse_intermixed_args(words))
    except StartupFailed as error:
        sys.exit(f"onnxserve: {printable(str(error))}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
