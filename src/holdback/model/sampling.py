"""Text drawn from a model's own distribution, repeatably."""

from collections.abc import Sequence

import torch
from transformers import GenerationConfig

from holdback.model.batches import Row
from holdback.model.internals import Network, quiet
from holdback.model.matmul import fast_matmul


@torch.no_grad()
def sample_continuations(network: Network, prompts: Sequence[Row], length: int, seed: int) -> list[list[int]]:
    """`length` tokens after each prompt, at temperature 1, with no stop at the end-of-text token."""
    longest, device = max(map(len, prompts)), network.device
    ids = torch.tensor([[*[0] * (longest - len(prompt)), *prompt] for prompt in prompts], device=device)
    mask = torch.arange(longest) >= torch.tensor([[longest - len(prompt)] for prompt in prompts])
    draws = iter(torch.rand(length, len(prompts), 1, generator=torch.Generator().manual_seed(seed)).to(device))

    def choose(_ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        # torch.multinomial draws a random number per vocabulary entry, which costs more than a small model does.
        cumulative = logits.softmax(-1).cumsum_(-1)
        chosen = torch.searchsorted(cumulative, next(draws) * cumulative[:, -1:]).clamp_(max=logits.shape[1] - 1)
        return cumulative.zero_().scatter_(1, chosen, 1.0)

    network.generation_config = GenerationConfig(max_new_tokens=length, pad_token_id=0)
    with quiet(), fast_matmul(device):
        output = network.generate(
            input_ids=ids, attention_mask=mask.long().to(device), logits_processor=[choose], synced_gpus=False
        )
    continuations: list[list[int]] = output[:, longest:].tolist()
    return continuations
