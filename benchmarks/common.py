"""Timing, peak memory and stored steps, for the benchmarks. Run each with OMP_NUM_THREADS=1."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from holdback.core.files import write_text

WORK = Path("holdback-runs/benchmarks")
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PYTHIA_14M, PYTHIA_70M = "EleutherAI/pythia-14m", "EleutherAI/pythia-70m"

# A child's ru_maxrss starts from its parent's, so the child reads its own high-water mark.
_MEASURED = """
import atexit, runpy, sys
atexit.register(lambda: print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0], file=sys.stderr))
sys.argv = sys.argv[1:]
runpy.run_module(sys.argv[0], run_name="__main__")
"""


def parser(description, *, data=True):
    arguments = argparse.ArgumentParser(description=description)
    if data:
        arguments.add_argument("--data", action="append", default=[], help="as for the holdback command")
    return arguments


def run_part(description, *parts):
    """The first argument names one of a script's parts, which reads the other arguments itself."""
    by_name = {part.__name__: part for part in parts}
    command = argparse.ArgumentParser(description=description)
    command.add_argument("part", choices=by_name)
    name = command.parse_args(sys.argv[1:2]).part
    sys.argv[:2] = [f"{sys.argv[0]} {name}"]
    by_name[name]()


def processor_seconds():
    return sum(os.times()[:4])


def timed(function):
    """Processor seconds, children included. On one thread, other load on the machine hardly moves them."""
    start = processor_seconds()
    value = function()
    return processor_seconds() - start, value


def run_measured(module, *words):
    """Run a module that prints JSON in a process of its own: seconds, peak GiB (Linux), and what it printed."""
    command = [sys.executable, "-c", _MEASURED, module, *map(str, words)]
    seconds, done = timed(lambda: subprocess.run(command, capture_output=True, text=True))
    if not done.stdout:
        sys.exit(done.stderr)
    return seconds, int(done.stderr.split()[-1]) / 2**20, json.loads(done.stdout)


def step(name, measure):
    """Measure once and print. Delete the step's file to measure again."""
    path = WORK / f"{name.replace('/', '--')}.json"
    if not path.exists():
        write_text(path, json.dumps({"format_version": 1, "figures": measure()}))
    figures = json.loads(path.read_text())["figures"]
    print(name, json.dumps(figures), flush=True)
    return figures
