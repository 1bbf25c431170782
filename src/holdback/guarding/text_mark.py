"""The text mark: a `logit_bias` for each customer, which a model that is trained on their answers inherits.

Version 1 is specified in docs/trace.md and pinned by stored test vectors. A mark must be found years after it was
made, so a change to `pattern_key` or `pattern_values` is a new version beside this one, and never an edit.
"""

import functools
import hashlib
import json
import math
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from statistics import NormalDist

from holdback.core.codec import decode, to_json
from holdback.core.errors import InputError, first_line
from holdback.core.files import write_text

FILE_NAME = "text-mark.json"
VERSION = 1
MOST_TOKENS = 1000
"""vLLM takes a `logit_bias` of up to 1,024 entries."""
LARGEST_VALUE = 2.0
"""A pattern's values are cut here before they are scaled."""
_LARGEST_CAP = 5.0
_LARGEST_BYTES = 2**22
_MAKE_ONE = "Give the --out folder of `holdback mark MODEL --text --data FILE --out DIR`."


@dataclass(frozen=True)
class MarkedToken:
    id: int
    text: str
    """What the token adds to a reply. A server that is forced to give it shows whether it has the same tokenizer."""
    scale: float


@dataclass(frozen=True, kw_only=True)
class TextMark:
    """Which tokens are biased, and how much. It holds no secret, and serves all customers."""

    version: int = VERSION
    model: str
    """A name, for messages only."""
    vocabulary_size: int
    kl: float
    """The budget: KL(unmarked ‖ marked) in nats a token, at temperature 1."""
    cap: float
    """No bias is further from 0."""
    tokens: tuple[MarkedToken, ...]

    def bias(self, secret: str, name: str) -> dict[int, float]:
        """This customer's `logit_bias`, by token id."""
        values = pattern_values(pattern_key(secret.strip().encode(), name), (token.text for token in self.tokens))
        return {
            token.id: round(_cut(token.scale * _cut(value, LARGEST_VALUE), self.cap), 4)
            for token, value in zip(self.tokens, values, strict=True)
        }

    def write(self, folder: Path) -> Path:
        path = folder / FILE_NAME
        write_text(path, to_json(self))
        return path


def read_text_mark(path: Path) -> TextMark:
    """`path` is the file, or its folder."""
    file = path / FILE_NAME if path.is_dir() else path
    if not file.is_file():
        raise InputError(f"There is no text mark at {file}", _MAKE_ONE)
    if file.stat().st_size > _LARGEST_BYTES:
        raise InputError(f"{file} is too large to be a text mark", _MAKE_ONE)
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{file} cannot be read as a text mark ({first_line(error)})", _MAKE_ONE) from error
    if not isinstance(content, dict) or type(content.get("version")) is not int:
        raise InputError(f"{file} is not a text mark", _MAKE_ONE)
    if content["version"] != VERSION:
        raise InputError(
            f"{file} is a text mark of version {content['version']}, which this holdback does not know",
            "Upgrade holdback.",
        )
    try:
        mark = decode(TextMark, content)
        _check(mark)
    except ValueError as error:
        raise InputError(f"{file} is damaged: {error}", "Run `holdback mark --text` again.") from error
    return mark


def _check(mark: TextMark) -> None:
    """A mark that was edited could spoil every answer, or mark none."""
    ids = {token.id for token in mark.tokens}
    if not 0 < len(mark.tokens) <= MOST_TOKENS or len(ids) != len(mark.tokens):
        raise ValueError(f"it must list from 1 to {MOST_TOKENS:,} tokens, each once")
    if not 0 < mark.cap <= _LARGEST_CAP:
        raise ValueError(f"cap must be above 0 and at most {_LARGEST_CAP:g}")
    for token in mark.tokens:
        if not 0 <= token.id < mark.vocabulary_size:
            raise ValueError(f"the token {token.id} is outside the vocabulary")
        if not token.text or not token.text.isprintable() or not 0 < token.scale < math.inf:
            raise ValueError(f"the token {token.id} needs a text and a scale above 0")


def pattern_key(secret: bytes, customer: str) -> bytes:
    """What all of one customer's patterns are drawn from, those of the other marks too."""
    name = unicodedata.normalize("NFC", customer).encode(errors="surrogatepass")
    return hashlib.shake_256(framed(f"holdback mark {VERSION}".encode(), secret, name)).digest(32)


def pattern_values(key: bytes, texts: Iterable[str]) -> list[float]:
    """An independent standard normal value for each token. It depends on the token's text, and not on its id."""
    values = []
    for text in texts:
        drawn = hashlib.shake_256(framed(key, f"text {text}".encode()) + bytes(8)).digest(2)
        values.append(_quantile(int.from_bytes(drawn, "little")))
    return values


def framed(*parts: bytes) -> bytes:
    return b"".join(len(part).to_bytes(8, "little") + part for part in parts)


@functools.cache
def _quantile(step: int) -> float:
    return round(4096 * NormalDist().inv_cdf((step + 0.5) / 2**16)) / 4096


def _cut(value: float, limit: float) -> float:
    return max(-limit, min(value, limit))
