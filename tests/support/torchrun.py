"""A command again, on two processes."""

import shlex

from tests.support import forked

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
    flags = "--nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    # Forks share torchrun's imports.
    flags += " --start-method=fork --run-path"
    words = [*flags.split(), script, *shlex.split(result.command)[1:], "--out", out]
    done = forked.python("-c", "from torch.distributed.run import main; main()", *words, HOLDBACK_DEBUG="1")
    assert done.returncode in exit_codes, done.stderr
