"""Outside programs, fresh installs and downloads, for the full tests."""

import os
import shutil
import subprocess
import sys

import pytest
from huggingface_hub import hf_hub_download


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


def install(folder, *requirements):
    """Makes a virtual environment, and returns its bin folder."""
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    pip = (sys.executable, "-m", "pip", "--python", folder / "bin/python")
    run(*pip, "install", "--quiet", "--no-compile", *requirements)
    run(*pip, "check")
    return folder / "bin"


def minilm_path():
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
