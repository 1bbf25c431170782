"""Attention for one new token in each row, which does not read most of the rows' padding.

On a CPU its time goes into reading keys and values, and with prompts of mixed lengths half of those may be padding.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from transformers import AttentionInterface

_BYTES_PER_CALL = 2**20
"""One more call of the kernel takes about as long as reading this much."""


@contextmanager
def skipping_padding() -> Iterator[None]:
    """Any order of rows gives the same result. It saves most where the longest come first."""
    plain = AttentionInterface()["sdpa"]
    AttentionInterface.register("sdpa", _InGroups(plain))
    try:
        yield
    finally:
        AttentionInterface.register("sdpa", plain)


class _InGroups:
    """Each group of rows leaves out the first columns, as far as all of its rows mask them."""

    def __init__(self, plain: Callable[..., Any]) -> None:
        self._plain = plain
        self._mask: torch.Tensor | None = None
        self._groups: list[tuple[slice, int]] = []

    def __call__(
        self,
        module: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: torch.Tensor | None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        mask = attention_mask
        is_decoding = mask is not None and mask.dtype == torch.bool and mask.shape == (len(key), 1, 1, key.shape[2])
        if mask is None or not is_decoding or query.shape[2] != 1 or kwargs.get("position_bias") is not None:
            return self._plain(module, query, key, value, mask, *args, **kwargs)
        # The layers of one step share their mask.
        if mask is not self._mask:
            starts = mask[:, 0, 0].byte().argmax(1).tolist()
            self._groups = _groups(starts, key[0, :, 0].nbytes + value[0, :, 0].nbytes)
            self._mask = mask
        outputs = []
        for rows, start in self._groups:
            own = (query[rows], key[rows, :, start:], value[rows, :, start:], mask[rows, :, :, start:])
            outputs.append(self._plain(module, *own, *args, **kwargs)[0])
        return torch.cat(outputs), None


def _groups(starts: Sequence[int], column_bytes: int) -> list[tuple[slice, int]]:
    """The rows of each group and its first column, from the first column that each row attends to."""
    earliest_from = list(itertools.accumulate(reversed(starts), min))[::-1]
    firsts = [0]
    for row, start in enumerate(earliest_from):
        saved = (start - earliest_from[firsts[-1]]) * (len(starts) - row) * column_bytes
        if saved >= _BYTES_PER_CALL:
            firsts.append(row)
    return [(slice(first, end), earliest_from[first]) for first, end in itertools.pairwise([*firsts, len(starts)])]
