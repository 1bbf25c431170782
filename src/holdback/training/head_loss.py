"""Cross-entropy through the head, a chunk of tokens at a time.

The gradients are worked out as each chunk is scored, so no logits are kept for a backward pass.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from holdback.model.devices import matmul
from holdback.model.head import Head

_CACHED_ROWS = 2048


@dataclass(frozen=True)
class Teacher:
    """The wanted distributions, as another model's head and what that head gets."""

    head: Head
    states: torch.Tensor


Targets = torch.Tensor | Teacher | Callable[[slice], torch.Tensor]
"""Token ids, a teacher, or a function that gives the wanted probabilities for a stretch of the tokens."""


def head_loss(head: Head, states: torch.Tensor, targets: Targets, *, bfloat16: bool = False) -> torch.Tensor:
    """The sum over `states`, which are [tokens, width]. `bfloat16` applies only where a gradient is taken."""
    kind, learning = states.device.type, torch.is_grad_enabled()
    dtype = torch.bfloat16 if bfloat16 and learning and head.cap is None else head.weight.dtype
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else dtype
    with torch.autocast(kind, enabled=False):
        apply: Callable[..., torch.Tensor] = _HeadLoss.apply
        return apply(states, head.weight, head.bias, head, targets, dtype, learning)


class _Logits:
    """One batch's logits, up to a constant for each token.

    States and rows of the head can share a part that is far larger than their differences, which rounding would then
    lose. So in a lower precision both are centred first.
    """

    def __init__(self, head: Head, states: torch.Tensor, dtype: torch.dtype) -> None:
        self._head = head
        weight, bias = head.weight.detach(), head.bias
        if dtype != weight.dtype == torch.float32 and head.cap is None and len(states):
            centre = states.mean(0, dtype=torch.float32)
            bias = weight @ centre + (0 if bias is None else bias)
            states, bias = states - centre, bias - bias.max()
            mean, centred = weight.mean(0), torch.empty_like(weight, dtype=dtype)
            for rows, lowered in zip(weight.split(_CACHED_ROWS), centred.split(_CACHED_ROWS), strict=True):
                torch.sub(rows, mean, out=lowered)
            weight = centred
        self.weight, self._states = weight.to(dtype), states.to(dtype)
        self._bias = None if bias is None else bias.to(dtype)

    def __call__(self, chunk: slice) -> torch.Tensor:
        raw = matmul(self._states[chunk], self.weight)
        raw = raw if self._bias is None else raw.add_(self._bias)
        return raw if self._head.scale == 1 and self._head.cap is None else self._head.transform(raw.float())


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        states: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        head: Head,
        targets: Targets,
        dtype: torch.dtype,
        learning: bool,
    ) -> torch.Tensor:
        for_states, for_weight, for_bias = (learning and wanted for wanted in context.needs_input_grad[:3])
        logits, wanted = _Logits(head, states, dtype), _by_chunk(targets, dtype)
        loss = states.new_zeros((), dtype=torch.float32)
        of_states = torch.empty_like(states) if for_states else None
        of_weight = of_bias = None
        # Each chunk adds to the whole weight's gradient, which shorter chunks would spend their time on.
        step = max(head.chunk_tokens * 4 // dtype.itemsize, states.shape[1] if for_weight else 0)
        for start in range(0, len(states), step):
            chunk = slice(start, start + step)
            if not learning:
                loss += _cross_entropy(logits(chunk), wanted(chunk))
                continue
            part, slope = _with_slope(head, logits(chunk), wanted(chunk))
            loss, slope = loss + part, slope.to(dtype)
            if of_states is not None:
                of_states[chunk] = matmul(slope, logits.weight.T)
            if for_weight:
                more = matmul(slope.T, states[chunk].to(dtype).T)
                of_weight = more.to(weight.dtype) if of_weight is None else of_weight.add_(more)
            if for_bias:
                of_bias = slope.sum(0, dtype=weight.dtype) + (0 if of_bias is None else of_bias)
        context.gradients = (of_states, of_weight, of_bias)
        return loss

    @staticmethod
    def backward(context: Any, *outer: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients = vars(context).pop("gradients")
        return *(None if each is None else each.mul_(outer[0]) for each in gradients), None, None, None, None


def _by_chunk(targets: Targets, dtype: torch.dtype) -> Callable[[slice], torch.Tensor]:
    if not isinstance(targets, Teacher):
        return targets.__getitem__ if isinstance(targets, torch.Tensor) else targets
    logits = _Logits(targets.head, targets.states, dtype)
    return lambda chunk: _softmax_in_place(logits(chunk))


def _softmax_in_place(logits: torch.Tensor) -> torch.Tensor:
    return torch.softmax(logits, -1, out=logits)


def _dot(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    if first.dtype == torch.float32:
        return torch.dot(first.view(-1), second.view(-1))
    # On a CPU, torch.dot in bfloat16 takes longer than the head's own product.
    return (first * second).sum(-1).float().sum()


def _cross_entropy(logits: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    own = logits.log_softmax(-1, dtype=torch.float32)
    if not wanted.is_floating_point():
        return -own.gather(1, wanted[:, None]).sum()
    return -(own.mul_(wanted).sum(-1) / wanted.sum(-1, dtype=torch.float32)).sum()


def _with_slope(head: Head, logits: torch.Tensor, wanted: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The loss, and its gradient with respect to the linear layer's output. One exponential serves both."""
    soft, top = wanted.is_floating_point(), logits.amax(-1).float()
    wanted = wanted.to(logits.dtype) if soft else wanted[:, None]
    expected = _dot(logits, wanted) if soft else logits.gather(1, wanted).float().sum()
    through_cap = None if head.cap is None else 1 - (logits / head.cap) ** 2
    slope = _softmax_in_place(logits)
    loss = (top - slope.amax(-1).float().log()).sum() - expected
    slope = slope.sub_(wanted) if soft else slope.scatter_(1, wanted, slope.gather(1, wanted) - 1)
    if through_cap is not None:
        slope *= through_cap
    if head.scale != 1:
        slope *= head.scale
    return loss, slope
