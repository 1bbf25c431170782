"""Cross-entropy through the head, a chunk of tokens at a time.

The gradients are worked out as each chunk is scored, so no logits are kept for a backward pass.
"""

from collections.abc import Callable
from typing import Any

import torch

from holdback.model.head import Head
from holdback.model.matmul import matmul

Targets = torch.Tensor | Callable[[slice], torch.Tensor]
"""Token ids, or a function that gives the wanted probabilities for a stretch of the tokens."""


def head_loss(head: Head, states: torch.Tensor, targets: Targets) -> torch.Tensor:
    """The sum over `states`, which are [tokens, width]."""
    kind = states.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else head.weight.dtype
    with torch.autocast(kind, enabled=False):
        apply: Callable[..., torch.Tensor] = _HeadLoss.apply
        return apply(states.to(dtype), head.weight, head.bias, head, targets, torch.is_grad_enabled())


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        states: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        head: Head,
        targets: Targets,
        learning: bool,
    ) -> torch.Tensor:
        for_states, for_weight, for_bias = (learning and wanted for wanted in context.needs_input_grad[:3])
        lowered, lowered_bias = weight.to(states.dtype), None if bias is None else bias.to(states.dtype)
        loss = states.new_zeros((), dtype=torch.float32)
        of_states = torch.empty_like(states) if for_states else None
        of_weight = of_bias = None
        # Each chunk adds to the whole weight's gradient, which shorter chunks would spend their time on.
        step = max(head.chunk_tokens, states.shape[1] if for_weight else 0)
        for start in range(0, len(states), step):
            chunk = slice(start, start + step)
            wanted = targets[chunk] if isinstance(targets, torch.Tensor) else targets(chunk)
            part, slope = _score(head, matmul(states[chunk], lowered, lowered_bias), wanted)
            loss += part
            if of_states is not None:
                of_states[chunk] = matmul(slope, lowered.T)
            if for_weight:
                more = matmul(states[chunk].T, slope.T).T if slope.dtype == weight.dtype else slope.T @ states[chunk]
                of_weight = more.to(weight.dtype) if of_weight is None else of_weight.add_(more)
            if for_bias:
                of_bias = slope.sum(0, dtype=weight.dtype) + (0 if of_bias is None else of_bias)
        context.gradients = (of_states, of_weight, of_bias)
        return loss

    @staticmethod
    def backward(context: Any, *outer: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients = vars(context).pop("gradients")
        return *(None if each is None else each.mul_(outer[0]) for each in gradients), None, None, None


def _score(head: Head, raw: torch.Tensor, wanted: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The loss, and its gradient with respect to the linear layer's output."""
    logits = raw if head.scale == 1 and head.cap is None else head.transform(raw.float())
    own = logits.log_softmax(-1, dtype=torch.float32)
    if wanted.is_floating_point():
        loss = -torch.dot(own.view(-1), wanted.view(-1))
        slope = own.exp_().sub_(wanted)
    else:
        picked = own.gather(1, wanted[:, None])
        loss, slope = -picked.sum(), own.exp_().scatter_(1, wanted[:, None], picked.expm1())
    if head.cap is not None:
        slope *= 1 - (logits / head.cap) ** 2
    if head.scale != 1:
        slope *= head.scale
    return loss, slope.to(raw.dtype)
