"""Each example's states at the cut: fetched once, kept on disk, and handed to the public layers from there."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from holdback.core.errors import InputError
from holdback.core.option_groups import LoadOptions
from holdback.core.progress import Progress
from holdback.model.batches import Batch, Row
from holdback.ship.bundles import Bundle
from holdback.ship.halves.caches import CacheHandle, transcribe
from holdback.ship.halves.loading import load_private
from holdback.ship.serve.client import SplitClient
from holdback.training.objectives import NextTokenLoss, RowStates
from holdback.training.trainee import Trainee

_REQUEST_TOKENS = 2048
_MOST_PADDING = 0.05
"""Of a request. A quota pays for padding too."""


@dataclass(frozen=True)
class Supplier:
    """The private half, wherever it runs."""

    states: Callable[[torch.Tensor], torch.Tensor]
    max_batch: int = _REQUEST_TOKENS
    max_batch_tokens: int = _REQUEST_TOKENS
    max_length: int | None = None
    tokens_left: int | None = None
    is_remote: bool = False

    @classmethod
    def remote(cls, client: SplitClient) -> "Supplier":
        about = client.about()
        return cls(
            lambda transcript: client(transcript, transcript.shape[1], None),
            about.limits.max_batch,
            min(_REQUEST_TOKENS, about.limits.max_batch_tokens),
            min(about.limits.max_length, about.limits.max_batch_tokens),
            about.tokens_left,
            is_remote=True,
        )

    @classmethod
    def local(cls, private: Bundle, options: LoadOptions) -> "Supplier":
        return cls(load_private(private, options).run)


def fetch_missing(store: RowStates, rows: Sequence[Row], connect: Callable[[], Supplier], progress: Progress) -> int:
    """Returns the tokens spent. Nothing is spent if the quota cannot cover all, and none is asked if all is stored."""
    if not (blocks := [block for block in store.blocks if not store.has(block)]):
        return 0
    supplier = connect()
    requests = [_requests(rows, block, supplier) for block in blocks]
    cost = sum(len(group) * len(rows[group[0]]) for groups in requests for group in groups)
    if supplier.max_length is not None and max(map(len, rows)) > supplier.max_length:
        raise InputError(
            f"The server takes rows of at most {supplier.max_length:,} tokens",
            f"Add --max-tokens {supplier.max_length}.",
        )
    if supplier.tokens_left is not None and cost > supplier.tokens_left:
        raise InputError(
            f"The data needs {cost:,} tokens, and this key's quota has {supplier.tokens_left:,} left",
            "Lower --rows or --max-tokens, or ask the owner for more.",
        )
    if supplier.is_remote:
        progress.note(f"Sending all {len(rows):,} rows to the owner's server, which can read them")
    with progress.bar(f"Fetching the states of {cost:,} tokens", cost) as advance:
        for block, groups in zip(blocks, requests, strict=True):
            found: dict[int, torch.Tensor] = {}
            for group in groups:
                batch = Batch.of(rows, group, torch.device("cpu"))
                states = supplier.states(transcribe(batch.ids)).cpu()
                found |= {row: state[: len(rows[row])] for row, state in zip(group, states, strict=True)}
                advance(batch.ids.numel())
            store.write(block, [found[row] for row in block])
    return cost


def _requests(rows: Sequence[Row], block: range, supplier: Supplier) -> list[list[int]]:
    """Groups of rows, each with its longest first."""
    groups: list[list[int]] = []
    for row in sorted(block, key=lambda row: -len(rows[row])):
        longest = len(rows[groups[-1][0]]) if groups else 0
        fits = groups and len(groups[-1]) < min(supplier.max_batch, supplier.max_batch_tokens // longest)
        if fits and len(rows[row]) >= (1 - _MOST_PADDING) * longest:
            groups[-1].append(row)
        else:
            groups.append([row])
    return groups


class FromStoredStates:
    """The next-token objective, and the `Boundary` of the network that it is used with."""

    def __init__(self, objective: NextTokenLoss, store: RowStates) -> None:
        self._objective, self._store = objective, store
        self.rows, self.counted_tokens = objective.rows, objective.counted_tokens
        self._states = torch.empty(0)

    def loss(self, trainee: Trainee, batch: Batch) -> torch.Tensor:
        self._states = self._store.read_padded(batch)
        return self._objective.loss(trainee, batch)

    def __call__(self, transcript: torch.Tensor, new: int, conversation: CacheHandle | None) -> torch.Tensor:
        return self._states
