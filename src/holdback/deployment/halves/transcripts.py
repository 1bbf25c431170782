"""All that the private layers need to know of a batch, as one int32 tensor of [rows, tokens, 3].

The three numbers are a token's id, its entry in the attention mask, and its position. Where a caller gave no
mask or no positions, the entry is `NOT_GIVEN`, and the model falls back on its own default as it would unsplit.
"""

from collections.abc import Sequence

import numpy as np
import torch

ID, MASK, POSITION = range(3)
NOT_GIVEN = -1


def transcribe(
    ids: torch.Tensor, mask: torch.Tensor | None = None, positions: torch.Tensor | None = None
) -> torch.Tensor:
    transcript = torch.full((*ids.shape, 3), NOT_GIVEN, dtype=torch.int32)
    transcript[..., ID] = ids
    if mask is not None:
        transcript[..., MASK] = mask[:, -ids.shape[1] :] != 0
    if positions is not None:
        # Counting along a mask gives -1 to the padding, whose position nothing reads.
        transcript[..., POSITION] = positions.clamp(min=0)
    return transcript


def stack(transcripts: Sequence[torch.Tensor], offsets: Sequence[int]) -> torch.Tensor:
    """The rows of all, each after as much padding as its offset, and with masks and positions spelt out."""
    length = max(offset + each.shape[1] for each, offset in zip(transcripts, offsets, strict=True))
    stacked, row = np.zeros((sum(map(len, transcripts)), length, 3), np.int32), 0
    for each, offset in zip((each.numpy() for each in transcripts), offsets, strict=True):
        own = stacked[row : (row := row + len(each)), offset : offset + each.shape[1]]
        own[..., ID], own[..., MASK] = each[..., ID], each[..., MASK] != 0
        own[..., POSITION] = np.where(each[..., POSITION] == NOT_GIVEN, np.arange(each.shape[1]), each[..., POSITION])
    return torch.from_numpy(stacked)


def is_given(transcript: torch.Tensor, column: int) -> bool:
    return bool((transcript[..., column] != NOT_GIVEN).any())


def is_token(transcript: torch.Tensor) -> torch.Tensor:
    """False for padding."""
    return transcript[..., MASK] != 0


def stretches(transcript: torch.Tensor) -> list[range]:
    """The fewest runs of tokens that each have their positions either given or not."""
    _, counts = (transcript[0, :, POSITION] == NOT_GIVEN).unique_consecutive(return_counts=True)
    return [range(stop - count, stop) for stop, count in zip(counts.cumsum(0).tolist(), counts.tolist(), strict=True)]
