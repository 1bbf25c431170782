"""Python in a process of its own, forked from one that has imported torch and transformers already."""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

_IMPORTED = [
    "holdback.cli",
    "holdback.core.charts",
    "holdback.decide.verify.run",
    "holdback.ship.split.run",
    "holdback.trace.marks.run",
    "torch.distributed.fsdp",
    "torch.distributed.run",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
]
_MOST_SECONDS = 400


def python(*words, **variables):
    """As `subprocess.run` of `python SCRIPT ...` or `python -c CODE ...`, with its output as text.

    `variables` are added to the environment. One that a library reads as it is imported has no effect.
    """
    words = list(map(str, words))
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_IMPORTED)
    with tempfile.NamedTemporaryFile("r") as out, tempfile.NamedTemporaryFile("r") as err:
        process = context.Process(target=_run, args=(words, os.environ | variables, out.name, err.name))
        process.start()
        try:
            process.join(_MOST_SECONDS)
            if process.exitcode is None:
                raise subprocess.TimeoutExpired(words, _MOST_SECONDS, out.read(), err.read())
        finally:
            process.terminate()
        return subprocess.CompletedProcess(words, process.exitcode, out.read(), err.read())


def _run(words, environment, out, err):
    import torch

    torch.set_num_threads(1)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, path in ((1, out), (2, err)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    if words[0] == "-c":
        sys.argv = ["-c", *words[2:]]
        exec(words[1], {"__name__": "__main__"})
    else:
        sys.argv = words
        sys.path.insert(0, str(Path(words[0]).parent))
        runpy.run_path(words[0], run_name="__main__")
