"""Give lm-eval the seeds of its own command line, without disturbing the caller's generators."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch

PYTHON_SEED = 0
HARNESS_SEED = 1234


@contextmanager
def harness_seeds(device: torch.device | None = None) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        random.seed(PYTHON_SEED)
        np.random.seed(HARNESS_SEED)
        # torch.manual_seed would also reseed accelerators that the model is not on.
        torch.default_generator.manual_seed(HARNESS_SEED)
        if device is not None and device.type != "cpu":
            accelerator = torch.get_device_module(device)
            stack.callback(accelerator.set_rng_state, accelerator.get_rng_state(device), device)
            accelerator.set_rng_state(torch.Generator(device).manual_seed(HARNESS_SEED).get_state(), device)
        yield
