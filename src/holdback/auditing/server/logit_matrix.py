"""A table of logits, prompts by tokens, that grows as far as it needs to."""

import itertools
import math
import statistics
from collections.abc import Iterable
from functools import partial

import numpy as np

from holdback.auditing.server.channels import read_tokens, trial
from holdback.auditing.server.extractors import LogitExtractor, Values
from holdback.auditing.server.top_k import Noise
from holdback.core.progress import Advance
from holdback.core.stats import Floats
from holdback.dialects.replies import Changed, Failed, Refused, Stopped, Unanswered

_FIRST_WIDE_ROW, _WIDE_ROW_GROWTH = 80, 4
_CHECKS = 3
_CHECKED_TOKENS = 8
_SAME_NATS = 0.01


class LogitMatrix:
    def __init__(self, extractor: LogitExtractor, noise: Noise, tokens: Iterable[int] | None = None) -> None:
        """The columns come from `tokens`, or else from the extractor."""
        self.extractor, self.tokens = extractor, list[int]()
        self.error = math.hypot(noise.error, extractor.ERROR)
        """The RMS error of an entry, in nats."""
        self._rows: list[Floats | None] = []
        self._candidates = extractor.columns() if tokens is None else iter(tokens)
        self.is_exhausted = False
        """Whether the channel has no more tokens to give."""
        self._noise, self._client = noise, extractor.caller.server.client
        self._checked = min(max(extractor.batch, 3), _CHECKED_TOKENS)
        self._first_reading: Values | None = None

    @property
    def prompts(self) -> int:
        """How many were asked, those that the server failed on included."""
        return len(self._rows)

    @property
    def values(self) -> Floats:
        """NaN where a value could not be read."""
        rows = [row for row in self._rows if row is not None and len(row) == len(self.tokens)]
        return np.array(rows).reshape(len(rows), len(self.tokens))

    def columns_for(self, least: int) -> int:
        """A row that one request holds must be asked again when it grows, so it grows seldom."""
        batch = self.extractor.batch
        if least > batch:
            return -(-least // batch) * batch
        wide = _FIRST_WIDE_ROW
        while wide < least:
            wide *= _WIDE_ROW_GROWTH
        return min(wide, batch)

    def cost(self, prompts: int, columns: int) -> int:
        """About how many more requests a table of this size takes."""
        batch = self.extractor.batch
        batches = -(-columns // batch)
        kept = batches if columns <= len(self.tokens) else len(self.tokens) // batch
        warming = self._noise.needs_warming and batches > 1
        old, new = self.prompts * (batches - kept), (prompts - self.prompts) * (batches + warming)
        checks = 2 * -(-self._checked // batch)
        return math.ceil((old + new + checks) * self.extractor.REQUESTS)

    def grow(self, prompts: int, columns: int, advance: Advance = lambda _: None) -> None:
        """Raises `Changed` unless the server answers afterwards as it did before the first row."""
        if self._first_reading is None:
            self._first_reading = self._reading()
        self.tokens += itertools.islice(self._candidates, max(0, columns - len(self.tokens)))
        self.is_exhausted |= len(self.tokens) < columns
        self._rows += [np.empty(0)] * (prompts - self.prompts)
        for index in range(self.prompts):
            if len(self.tokens) <= self.extractor.batch and index + 1 < self.prompts:
                # A long reply takes a while to read, and the server can be working on the next.
                self._client.prepare(partial(self._fill, index + 1), meanwhile=partial(self._fill, index))
            self._fill(index)
            advance(1)
        self._check_unchanged()

    def _fill(self, index: int) -> None:
        if (row := self._rows[index]) is not None and len(row) < len(self.tokens):
            self._rows[index] = self._extended(index, row)

    def _extended(self, index: int, row: Floats) -> Floats | None:
        extractor = self.extractor
        kept = len(row) // extractor.batch * extractor.batch
        tokens = self.tokens[kept:]
        try:
            if self._noise.needs_warming and len(self.tokens) > extractor.batch:
                with self._client.live():
                    extractor.read(index, tokens[:1])
            values = read_tokens(extractor, index, tokens)
        except Failed:
            return None
        except (Refused, Unanswered) as error:
            raise Stopped(f"A request like earlier ones failed ({error})", "Run the same command again.") from error
        return np.append(row[:kept], [values.get(token, math.nan) for token in tokens])

    def _reading(self) -> Values:
        try:
            return trial(self.extractor, self._checked)
        except (Refused, Unanswered) as error:
            raise Changed(f"The server no longer grants what it did ({error})") from error

    def _check_unchanged(self) -> None:
        """Load from other callers also moves values, but not every time."""
        first = self._first_reading or {}
        tolerance = _SAME_NATS + 4 * self.error + (self._noise.cold_shift or 0)
        for _ in range(_CHECKS):
            with self._client.live():
                now = self._reading()
            shifts = [abs(now[token] - value) for token, value in first.items() if token in now]
            if not first or (shifts and statistics.median(shifts) <= tolerance):
                return
        raise Changed("The server's values for one prompt changed during the run, by another model or by heavy load")
