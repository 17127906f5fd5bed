"""Outside programs, fresh installs and downloads, for the full tests."""

import os
import shutil
import subprocess
import sys

import pytest
from huggingface_hub import hf_hub_download

from support.server import ROOT


def program(name):
    """Its path. CI installs every program, so there a missing one is a failure."""
    path = shutil.which(name)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return path


def run(*command, **options):
    """Returns what it printed."""
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=600, **options
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def uv(*arguments):
    return run(sys.executable, ROOT / "scripts/run_uv.py", *arguments)


def environment(folder):
    """Makes an empty virtual environment unless it is there, and returns its Python."""
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    return folder / "bin/python"


def install(folder, *requirements):
    """Adds to the virtual environment in that folder, and returns its bin folder."""
    python = environment(folder)
    uv("pip", "install", "--python", python, *requirements)
    uv("pip", "check", "--python", python)
    return python.parent


def minilm_path():
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
