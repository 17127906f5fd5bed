"""Finds the `console` examples in the docs, and runs them against a test's server."""

import os
import re
import sys
from pathlib import Path

from support.programs import program, run
from support.server import ROOT

PAGES = [
    page
    for pattern in ("*.md", "docs/*.md", "deploy/*.md", "protos/*.md", "*/*/README.md")
    for page in sorted(ROOT.glob(pattern))
]


def examples(page):
    """Each command with the output shown under it."""
    for block in re.findall(r"^```console\n(.*?)^```", page.read_text(), re.M | re.S):
        for example in re.split(r"^\$ ", block, flags=re.M)[1:]:
            command, _, output = example.replace("\\\n", "").partition("\n")
            yield command, output


def examples_of(tool):
    return [each for page in PAGES for each in examples(page) if each[0].startswith(f"{tool} ")]


def programs(page, language):
    """Each block of that language which has a `text` block under it, with that text."""
    pattern = rf"^```{language}\n((?:(?!```).)*)```\n\n```text\n(.*?)^```"
    return re.findall(pattern, page.read_text(), re.M | re.S)


def aimed_at(server, text):
    text = text.replace("localhost:8001", server.http_address)
    return text.replace("localhost:50051", server.grpc_address)


def check_example(server, command, shown, cwd=ROOT):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    if not command.startswith("python "):
        program(command.split()[0])
    printed = run("sh", "-c", aimed_at(server, command), cwd=cwd, env=os.environ | {"PATH": path})
    assert _comparable(printed) == _comparable(shown)


def _comparable(text):
    """Without layout, or the last digits of a float, which differ between CPUs."""
    rounded = re.sub(r"\d+\.\d+(e-?\d+)?", lambda number: f"{float(number[0]):.3g}", text)
    return "".join(rounded.split())
