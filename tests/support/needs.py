"""What a test may need beyond the Python packages. `tests/conftest.py` makes markers of these."""

import functools
import os
import shutil
from pathlib import Path

import httpx
import pytest
from huggingface_hub import hf_hub_download

from holdback.core.errors import InputError
from holdback.decide.lm_eval.sandbox import Sandbox


def _not_on_path(*programs):
    absent = [program for program in programs if not shutil.which(program)]
    return f"needs {' and '.join(absent)} on PATH" if absent else None


def _no_sandbox():
    try:
        Sandbox()
    except InputError as error:
        return f"needs a bubblewrap that can make a sandbox: {error.cause}"
    return None


def _no_file(variable, what):
    return None if Path(os.environ.get(variable, "")).is_file() else f"needs {variable}, the path of {what}"


# Everything that .ci/run installs.
_PROGRAMS = {
    "actionlint": lambda: _not_on_path("actionlint"),
    "bubblewrap": _no_sandbox,
    "chromium": lambda: _not_on_path("chromium"),
    "gguf-converter": lambda: _no_file("HOLDBACK_GGUF_CONVERTER", "llama.cpp's convert_hf_to_gguf.py"),
    "llama.cpp": lambda: _not_on_path("llama-server", "llama-quantize"),
    "ollama": lambda: _not_on_path("ollama"),
    "sarif-schema": lambda: _no_file("HOLDBACK_SARIF_SCHEMA", "SARIF 2.1.0's schema"),
}


@functools.cache
def why_absent(program):
    """The reason to skip a test of this program, or None where it works."""
    return _PROGRAMS[program]()


@functools.cache
def _hub_gives(model):
    try:
        for file in ("config.json", "tokenizer.json", "model.safetensors"):
            hf_hub_download(model, file)
    except (OSError, httpx.HTTPError):
        return False
    return True


def hub_model(model):
    """Returns the name, or skips the test. Only distilgpt2 and gpt2 may be used without asking."""
    if not _hub_gives(model):
        pytest.skip(f"the hub does not give {model}")
    return model
