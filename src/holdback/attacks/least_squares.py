"""The last step of a boundary fit, in closed form.

In most models a layer adds its last linear module's output to the hidden state. The best weights for that module,
given all the others, are then a least-squares solution, which training by gradients nears only slowly.
"""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from holdback.attacks.losses import error_weights
from holdback.model import replay
from holdback.model.adapters import linear_modules
from holdback.model.batches import Batch, group_by_length
from holdback.model.devices import matmul
from holdback.training.objectives import Objective, RowStates
from holdback.training.trainee import Trainee, add_to, own_shard
from holdback.training.trainer import mean_loss

_RIDGE = 0.01
"""As a share of the inputs' mean square."""
_MOST_INPUTS = 16_384
"""A module with more is left as it is. The equations for this many take 1 GiB."""
_TOKENS_PER_WIDTH = 32
"""More tokens than this many times the model's width change the solution little."""
_CHECK_SHARE = 1 / 8
_MOST_CHECK_ROWS = 16
_LEAST_PROGRESS = 0.05
"""The share of its first loss that training must have removed by itself."""


class _Equations:
    """The normal equations for a change to one module's weights."""

    def __init__(self, linear: nn.Module, inputs: int, outputs: int, device: torch.device) -> None:
        self.linear = linear
        self._gram = torch.zeros(inputs, inputs, device=device)
        self._products = torch.zeros(inputs, outputs, device=device)

    def add(self, inputs: torch.Tensor, errors: torch.Tensor, weights: torch.Tensor) -> None:
        weighted = inputs.T * weights
        self._gram += matmul(weighted, inputs.T)
        self._products += matmul(weighted, errors.T)

    def solve(self) -> torch.Tensor:
        """In the layout of the module's weight. It is not finite if the equations were not."""
        self._gram.diagonal().add_(_RIDGE * self._gram.diagonal().mean())
        factor, _ = torch.linalg.cholesky_ex(self._gram.cpu())
        change = torch.cholesky_solve(self._products.cpu(), factor).to(self._gram.device)
        return change if isinstance(self.linear, Conv1D) else change.T


class LeastSquares:
    """Under torchrun each process reads all of the rows, so that all find the same weights."""

    def __init__(self, trainee: Trainee, objective: Objective, handed_on: Mapping[int, RowStates]) -> None:
        """`objective` is the loss on the states in `handed_on`."""
        self._trainee = trainee
        self._objective = objective
        self._handed_on = handed_on
        self._before: list[tuple[nn.Parameter, torch.Tensor]] = []

    @torch.no_grad()
    def solve(self, rows: Sequence[int]) -> None:
        """The solution is kept only if it lowers the loss on a few of the rows, which it is not given.

        It does not where a norm follows the module, or where training has come nearer than the rows allow it to.
        """
        self._before = []
        held_out = min(_MOST_CHECK_ROWS, int(_CHECK_SHARE * len(rows)))
        if not held_out:
            return
        check, rest = rows[:held_out], rows[held_out:]
        totals = itertools.accumulate(len(self._objective.rows[row]) for row in rest)
        limit = _TOKENS_PER_WIDTH * self._trainee.architecture.width
        fitted = rest[: 1 + sum(total < limit for total in totals)]

        loss = mean_loss(self._trainee, self._objective, check)
        for equations in self._equations(fitted):
            weight = equations.linear.get_parameter("weight")
            self._before.append((weight, own_shard(weight).clone()))
            add_to(weight, equations.solve())
        if not mean_loss(self._trainee, self._objective, check) < loss:
            self.undo()

    @torch.no_grad()
    def undo(self) -> None:
        """Put back the weights that training left, since it goes on badly from the solution."""
        for weight, values in self._before:
            own_shard(weight).copy_(values)
        self._before = []

    def _equations(self, rows: Sequence[int]) -> list[_Equations]:
        trainee, objective = self._trainee, self._objective
        layers = trainee.architecture.layers(trainee.network)
        by_layer: dict[int, _Equations] = {}
        for group in group_by_length([objective.rows[row] for row in rows], trainee.hardware.micro_batch_tokens):
            batch = Batch.of(objective.rows, [rows[index] for index in group], trainee.hardware.world.device)
            with ExitStack() as stack:
                calls = {index: stack.enter_context(_last_call(layers[index], batch)) for index in self._handed_on}
                trainee.run(functools.partial(objective.loss, trainee, batch), exact=True)
            for index, call in calls.items():
                if "linear" not in call:
                    continue
                inputs, wanted = call["inputs"], self._handed_on[index].read(batch).float()
                if index not in by_layer:
                    by_layer[index] = _Equations(call["linear"], inputs.shape[1], wanted.shape[1], inputs.device)
                if by_layer[index].linear is call["linear"]:
                    by_layer[index].add(inputs, wanted - call["output"], error_weights(wanted, batch))
        return list(by_layer.values())


class AfterTraining(LeastSquares):
    """It solves only once training has lowered the loss.

    The solution alone learns enough to pass for a fair attack, so it would let one whose training is broken "hold".
    """

    def __init__(
        self, trainee: Trainee, objective: Objective, handed_on: Mapping[int, RowStates], rows: Sequence[int]
    ) -> None:
        """`trainee` must be untrained, and `rows` are in the order that it will train on them."""
        super().__init__(trainee, objective, handed_on)
        self._first_rows = rows[:_MOST_CHECK_ROWS]
        self._first_loss = mean_loss(trainee, objective, self._first_rows)

    def solve(self, rows: Sequence[int]) -> None:
        if mean_loss(self._trainee, self._objective, self._first_rows) < (1 - _LEAST_PROGRESS) * self._first_loss:
            super().solve(rows)


@contextmanager
def _last_call(layer: nn.Module, batch: Batch) -> Iterator[dict[str, Any]]:
    """Notes the layer's `output`, and the last trained `linear` module that fits it, with its `inputs`."""
    call: dict[str, Any] = {}
    calls: list[tuple[nn.Module, torch.Tensor, torch.Tensor]] = []

    def note_linear(linear: nn.Module, arguments: tuple[torch.Tensor, ...], output: Any) -> None:
        calls.append((linear, arguments[0], output))

    def note_layer(_layer: nn.Module, _arguments: Any, output: Any) -> None:
        hidden = replay.hidden_of(output)
        call["output"] = hidden[batch.real]
        for linear, inputs, given in calls:
            fits = isinstance(given, torch.Tensor) and given.numel() == hidden.numel()
            if fits and given.shape[-1] == hidden.shape[-1] and inputs.shape[-1] <= _MOST_INPUTS:
                call["linear"], call["inputs"] = linear, inputs.reshape(*batch.ids.shape, -1)[batch.real]

    with ExitStack() as stack:
        for linear in linear_modules(layer).values():
            if type(linear) in (nn.Linear, Conv1D) and linear.get_parameter("weight").requires_grad:
                stack.enter_context(linear.register_forward_hook(note_linear))
        stack.enter_context(layer.register_forward_hook(note_layer))
        yield call
