"""`onnxserve check`."""

import argparse
from typing import NoReturn

from onnxserve.cli import serve
from onnxserve.cli.trial import Trial, run_trial
from onnxserve.core.errors import printable, quoted

USAGE = "SOURCE ... [flags]"
EPILOG = """\
It takes the flags of `serve`, but listens only on free loopback ports, and for a moment.
The exit status is 1 if anything fails, or there is no model. Warnings do not change it.

examples:
  onnxserve check ./models
  onnxserve check ./models --config defaults.yaml --execution-providers cuda
"""

add_arguments = serve.add_arguments


def run(arguments: argparse.Namespace) -> NoReturn:
    run_trial(arguments, _report)


def _report(trial: Trial) -> bool:
    problems, ready_count = list(trial.passed_over), 0
    warnings = list(trial.warnings)
    for record in trial.records:
        problems += [f"{record.name}: {problem}" for problem in record.problems()]
        for version, served in sorted(record.serving.items()):
            ready_count += 1
            doubt = served.announcement.warm_up_doubt
            note = f"; it has not been seen to run: {doubt}" if doubt else ""
            print(printable(f"ok      {record.name}, version {version}{note}"))
            warnings += [
                f"model {quoted(record.name)} version {version}: {warning}"
                for warning in served.announcement.warnings
            ]
    if not (problems or ready_count):
        problems.append(
            "no model was found; expected NAME.onnx, NAME/model.onnx or NAME/1/model.onnx"
        )
    for warning in warnings:
        print(printable(f"warning {warning}"))
    for problem in problems:
        print(printable(f"FAILED  {problem}"))
    print(f"{ready_count} ready, {len(problems)} failed")
    return not problems
