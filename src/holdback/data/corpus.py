"""A seeded sample of token examples, mixed evenly from several sources."""

import hashlib
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Any

from holdback.core.errors import InputError
from holdback.core.results import DataSummary
from holdback.data.cells import UnusableRowError
from holdback.data.formats.arrow import require_datasets
from holdback.data.options import ReadOptions
from holdback.data.reading import Reading
from holdback.data.records import Record
from holdback.data.scanning import Scan
from holdback.data.sources import is_hub_name
from holdback.data.tokenising import Encoded, Encoder, Example

BUILT_IN_NAME = "built-in sample (model-written)"
_BUILT_IN_PATH = Path(__file__).parent / "sample" / "rows.jsonl"
_NO_FLAGS = ReadOptions()
_FEWEST_ROWS = 8


@dataclass(frozen=True)
class Corpus:
    examples: tuple[Example, ...]
    summaries: tuple[DataSummary, ...]

    @property
    def digest(self) -> str:
        """SHA-256 of the examples, to detect changed data on resume."""
        digest = hashlib.sha256()
        for example in self.examples:
            digest.update(f"{example.source} {example.answer_start} {list(example.ids)}\n".encode())
        return digest.hexdigest()

    def hold_out(self, most: int) -> tuple[list[Example], list[Example]]:
        """The first rows, at most a quarter of all, and the others. No row is in both."""
        distinct = list({example.ids: example for example in self.examples}.values())
        if len(distinct) < _FEWEST_ROWS:
            raise InputError(
                f"The data has only {len(distinct)} different rows, too few to keep some for scoring",
                f"Give --data at least {_FEWEST_ROWS}, and better {4 * most:,}.",
            )
        count = min(most, len(distinct) // 4)
        return distinct[:count], distinct[count:]


def check_sources(sources: Sequence[str], options: ReadOptions) -> None:
    """Fail on a bad local source before a model is downloaded. Reads up to the first usable row."""
    for scan in _scans(sources, options):
        if is_hub_name(scan.source):
            require_datasets()
        else:
            scan.check()


def load_corpus(
    sources: Sequence[str],
    tokenizer: Any,
    *,
    rows: int,
    max_tokens: int,
    seed: int,
    options: ReadOptions = _NO_FLAGS,
    token_limit: int | None = None,
) -> Corpus:
    """Up to `rows` examples in random order; a smaller `rows` gives a prefix of a larger one.

    With `token_limit`, the example that brings the total to the limit is the last.
    No sources means the built-in sample.
    """
    _check_at_least(rows, 1, "number of rows")
    _check_at_least(max_tokens, 2, "number of tokens per row")
    if token_limit is not None:
        _check_at_least(token_limit, 1, "token limit")
        rows = min(rows, math.ceil(token_limit / 2))
    encoder = Encoder(tokenizer, max_tokens, instructions_as_chat=not sources)
    scans = _scans(sources, options) or [Scan(str(_BUILT_IN_PATH), Reading(_NO_FLAGS))]
    pools = [_Pool(scan, index, encoder, rows, seed) for index, scan in enumerate(scans)]
    examples = _mix(pools, rows, token_limit or math.inf)
    names = sources or [BUILT_IN_NAME]
    return Corpus(examples, tuple(pool.summary(str(name)) for pool, name in zip(pools, names, strict=True)))


def _check_at_least(value: int, least: int, name: str) -> None:
    if value < least:
        raise InputError(f"The {name} is {value}", f"Make it at least {least}.")


def _scans(sources: Sequence[str], options: ReadOptions) -> list[Scan]:
    if isinstance(sources, str):
        raise InputError("The data sources are one string", f"Pass a list, as in [{sources!r}].")
    return [Scan(str(source), Reading(options, only_source=len(sources) == 1)) for source in sources]


class _Pool:
    """The rows drawn from one source, tokenised as they are taken."""

    def __init__(self, scan: Scan, index: int, encoder: Encoder, rows: int, seed: int) -> None:
        self.scan = scan
        self.sampled = 0
        self._cut = 0
        self._dropped: Counter[str] = Counter()
        self._index = index
        self._encoder = encoder
        # The spare rows stand in for those that prove unusable only when tokenised.
        records = scan.sample(2 * rows + 100, f"{seed}/{index}", self._shrink)
        self.holds_every_row = len(records) == scan.rows - scan.skips.total()
        self._records = iter(records)

    def _shrink(self, record: Record) -> Record | Encoded | str:
        """A long row is tokenised at once, so that the sample holds its start and not all of it."""
        return self._encode(record) if record.characters > 2 * self._encoder.characters_read else record

    def _encode(self, record: Record) -> Encoded | str:
        """Or the reason why it cannot be."""
        try:
            return self._encoder.encode(record, self._index)
        except UnusableRowError as error:
            return str(error)

    def take(self) -> Example | None:
        reason = None
        for record in self._records:
            encoded = self._encode(record) if isinstance(record, Record) else record
            if isinstance(encoded, str):
                self.scan.skips[reason := encoded] += 1
                continue
            if encoded.lacked_template:
                self.scan.reading.note("the tokenizer has no chat template, so messages were laid out as 'Role: text'")
            self.sampled += 1
            self._cut += encoded.was_cut
            self._dropped.update(encoded.dropped)
            return encoded.example
        if not self.sampled:
            raise InputError(
                f"{self.scan.source}: none of the drawn rows can be tokenised ({reason})",
                "Change the rows to suit this model, or choose other columns with --columns.",
            )
        return None

    def summary(self, name: str) -> DataSummary:
        scan = self.scan
        skips = [f"{_rows(count)} skipped: {reason}" for reason, count in scan.skips.most_common()]
        dropped = [f"the chat template left out {kind} in {_rows(n)}" for kind, n in self._dropped.most_common()]
        return DataSummary(
            source=name,
            shape="mixed" if len(scan.shapes) > 1 else next(iter(scan.shapes)),
            rows=scan.rows,
            skipped=scan.skips.total(),
            sampled=self.sampled,
            cut=self._cut,
            notes=(*skips, *dropped, *scan.reading.notes),
        )


def _rows(count: int) -> str:
    return f"{count:,} {'row' if count == 1 else 'rows'}"


def _mix(pools: list[_Pool], rows: int, token_limit: float) -> tuple[Example, ...]:
    examples: list[Example] = []
    tokens = 0
    used_up: list[_Pool] = []
    for pool in cycle(pools):
        if len(examples) == rows or tokens >= token_limit or len(used_up) == len(pools):
            break
        if pool in used_up:
            continue
        if example := pool.take():
            examples.append(example)
            tokens += len(example.ids)
            for other in used_up:
                other.scan.reading.note(f"ran out after {other.sampled:,}; the other sources filled up")
        elif pool.holds_every_row:
            used_up.append(pool)
        else:
            # A larger draw would go on with this source, so filling up here would not be its prefix.
            pool.scan.reading.note("most drawn rows were skipped, so the sample is smaller than was asked")
            break
    return tuple(examples)
