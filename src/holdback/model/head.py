"""The last linear layer, with whatever the model does to its output."""

from dataclasses import dataclass, replace

import torch
from torch import nn

from holdback.core.errors import InputError
from holdback.model import replay
from holdback.model.architecture import Architecture
from holdback.model.internals import Network, quiet


@dataclass(frozen=True)
class Head:
    """logits = cap · tanh(scale · (W h + b) / cap), or without the tanh where there is no cap."""

    weight: torch.Tensor
    bias: torch.Tensor | None
    scale: float = 1.0
    cap: float | None = None

    @property
    def chunk_tokens(self) -> int:
        """How many tokens' logits to form at once. On a CPU they should stay in the processor's cache."""
        entries = 6_500_000 if self.weight.device.type == "cpu" else 128_000_000
        return max(64, entries // len(self.weight))

    def in_precision(self, dtype: torch.dtype) -> "Head":
        bias = None if self.bias is None else self.bias.detach().to(dtype)
        return replace(self, weight=self.weight.detach().to(dtype), bias=bias)

    def logits(self, states: torch.Tensor) -> torch.Tensor:
        return self.transform(nn.functional.linear(states.to(self.weight.dtype), self.weight, self.bias).float())

    def transform(self, raw: torch.Tensor) -> torch.Tensor:
        scaled = raw if self.scale == 1 else raw * self.scale
        return scaled if self.cap is None else torch.tanh(scaled / self.cap) * self.cap


@torch.no_grad()
def read_head(architecture: Architecture, network: Network) -> Head:
    """Measure the scale and the cap, by replacing the head's output with known values."""
    linear = network.get_output_embeddings()
    if not isinstance(linear, nn.Linear):
        raise InputError(f"{architecture.name} has no linear output layer", "Give a model that has one.")
    device = linear.weight.device
    # Powers of two pass through a scale with no rounding but the scale's own.
    small, large = 2.0**-20, 2.0**30
    raw = torch.linspace(-40, 40, linear.out_features, device=device).repeat(1, 3, 1)
    raw[0, 0], raw[0, 1] = small, large
    with (
        replay.with_proxies(architecture, network, lambda _, hidden, __: replay.as_layer_output(architecture, hidden)),
        linear.register_forward_hook(lambda *_: raw.clone()),
        quiet(),
    ):
        logits = network(input_ids=torch.zeros(1, 3, dtype=torch.long, device=device), use_cache=False).logits[0]
    scale, top = float(logits[0, 0]) / small, float(logits[1, 0])
    cap = top if top < 0.5 * scale * large else None
    head = Head(linear.weight, linear.bias, 1.0 if abs(scale - 1) < 1e-6 else scale, cap)
    expected = head.transform(raw[0, 2])
    if logits[2].shape != expected.shape or not torch.allclose(logits[2].float(), expected, rtol=1e-4, atol=1e-4):
        raise InputError(
            f"{architecture.name} changes its logits by more than a scale and a soft cap",
            "holdback cannot score this architecture.",
        )
    return head
