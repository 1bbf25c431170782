"""A command again, on two processes."""

import os
import shlex
import subprocess
import sys

_CHECKED = """
from torch.distributed.tensor import DTensor
from holdback import cli
from holdback.training.trainer import Trainer

step = Trainer._step

def sharded_step(self, rows):
    assert all(isinstance(each, DTensor) for each in self._trainee.parameters())
    step(self, rows)

Trainer._step = sharded_step
cli.main()
"""


def repeat_sharded(result, out, prelude="", exit_codes=(0,)):
    """It fails unless every weight is sharded at every step."""
    (script := out.with_suffix(".py")).write_text(prelude + _CHECKED)
    launcher = "-m torch.distributed.run --nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0"
    words = [sys.executable, *launcher.split(), "--local-addr=127.0.0.1", script, *shlex.split(result.command)[1:]]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "HOLDBACK_DEBUG": "1"}
    done = subprocess.run([*words, "--out", out], capture_output=True, text=True, env=environment, timeout=400)
    assert done.returncode in exit_codes, done.stderr
