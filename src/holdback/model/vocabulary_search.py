"""Drawing tokens and finding the likeliest, with one quick pass over the vocabulary.

A sum or a maximum is about ten times as fast as a cumulative sum or `topk`. So each function finds its blocks of the
vocabulary first, and then looks only in those.
"""

import torch

_BLOCK = 128


def draw_tokens(chances: torch.Tensor, draws: torch.Tensor) -> torch.Tensor:
    """A token for each row of `chances`, from a uniform number for each. A token with no chance is never drawn.

    torch.multinomial draws a random number per vocabulary entry, which costs more than a small model does.
    """
    size = chances.shape[1]
    blocks, rest = _in_blocks(chances)
    of_blocks = torch.cat([blocks.sum(-1), rest.sum(-1, keepdim=True)], 1)
    block, within = _place_of(of_blocks, draws[:, None])
    ids = block * _BLOCK + torch.arange(_BLOCK, device=chances.device)
    of_ids = chances.gather(1, ids.clamp(max=size - 1)) * (ids < size)
    place, _ = _place_of(of_ids, within)
    return ids.gather(1, place)[:, 0].clamp(max=size - 1)


def likeliest(logprobs: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The ids and the values of each row's `count` largest, in falling order."""
    rows, size = logprobs.shape
    device = logprobs.device
    blocks, rest = _in_blocks(logprobs)
    best = blocks.amax(-1).topk(min(count, blocks.shape[1])).indices
    in_best = best[:, :, None] * _BLOCK + torch.arange(_BLOCK, device=device)
    in_rest = torch.arange(size - rest.shape[1], size, device=device).expand(rows, -1)
    ids = torch.cat([in_best.flatten(1), in_rest], 1)
    top = logprobs.gather(1, ids).topk(min(count, size))
    return ids.gather(1, top.indices), top.values


def _in_blocks(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """[rows, blocks, block], and the columns that are left over."""
    count = values.shape[1] // _BLOCK
    return values[:, : count * _BLOCK].unflatten(1, (count, _BLOCK)), values[:, count * _BLOCK :]


def _place_of(chances: torch.Tensor, draws: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For draws of [rows, 1] from 0 to 1: the column that each falls in, and how far into it, from 0 to 1."""
    edges = torch.nn.functional.pad(chances.cumsum(-1), (1, 0))
    wanted = (draws * edges[:, -1:]).clamp(min=torch.finfo(chances.dtype).tiny)
    end = torch.searchsorted(edges, wanted).clamp(1, chances.shape[1])
    low = edges.gather(1, end - 1)
    high = edges.gather(1, end)
    return end - 1, (wanted - low) / (high - low)
