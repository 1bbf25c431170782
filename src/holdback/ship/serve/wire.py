"""What a customer and the private half's server say to each other. docs/deploy.md describes it."""

import hashlib
from dataclasses import dataclass

import numpy as np
import safetensors
import safetensors.numpy
import safetensors.torch
import torch

from holdback.guarding.asgi import Refusal
from holdback.ship.halves.caches import ID, MASK, NOT_GIVEN, POSITION

FORMAT_VERSION = 1
ABOUT_ROUTE, STATES_ROUTE = "/v1/split", "/v1/states"
SPLIT_HEADER, CONVERSATION_HEADER, ENDED_HEADER = "holdback-split", "holdback-conversation", "holdback-ended"
MOST_ENDED = 64
CONTENT_TYPE = "application/octet-stream"
RESEND_CODES = ("unknown_conversation", "past_not_held")
"""The refusals that a client answers by sending the conversation from its start."""

_DIGEST_BYTES = 32
_LARGEST_HEADER_BYTES = 1024
_DTYPES = {"tokens": ("I32", "<i4"), "past_length": ("I32", "<i4"), "past_digests": ("U8", "u1")}


@dataclass(frozen=True, kw_only=True)
class Limits:
    vocabulary_size: int
    max_batch: int
    max_length: int
    max_batch_tokens: int

    @property
    def body_bytes(self) -> int:
        return 8 + _LARGEST_HEADER_BYTES + 4 + _DIGEST_BYTES * self.max_batch + 12 * self.max_batch_tokens


@dataclass(frozen=True, kw_only=True)
class About:
    """The reply on `ABOUT_ROUTE`."""

    format_version: int
    limits: Limits
    tokens_left: int | None
    """None where there is no quota."""


@dataclass(frozen=True)
class StatesRequest:
    tokens: torch.Tensor
    """The transcript of the new tokens."""
    past_length: int = 0
    past_digests: tuple[bytes, ...] = ()
    """For each row, what its first `past_length` tokens were."""

    @classmethod
    def continuing(cls, transcript: torch.Tensor, past_length: int) -> "StatesRequest":
        return cls(transcript[:, past_length:], past_length, digests(transcript, past_length) if past_length else ())

    @property
    def cost(self) -> int:
        """Padding has states too, so it counts."""
        return self.tokens.shape[0] * self.tokens.shape[1]


def digests(transcript: torch.Tensor, length: int) -> tuple[bytes, ...]:
    return tuple(hashlib.sha256(row[:length].astype("<i4").tobytes()).digest() for row in transcript.numpy())


def encode_request(request: StatesRequest) -> bytes:
    arrays = {"tokens": request.tokens.contiguous().numpy()}
    if request.past_length:
        arrays["past_length"] = np.array([request.past_length], np.int32)
        arrays["past_digests"] = np.frombuffer(b"".join(request.past_digests), np.uint8).reshape(-1, _DIGEST_BYTES)
    return safetensors.numpy.save(arrays)


def decode_request(body: bytes, limits: Limits) -> StatesRequest:
    """Raises `Refusal` for anything that the model could not take."""
    tensors = _tensors(body)
    if set(tensors) not in ({"tokens"}, set(_DTYPES)):
        raise _malformed("must hold tokens, and either both of past_length and past_digests or neither")
    tokens = tensors["tokens"]
    if tokens.ndim != 3 or tokens.shape[2] != 3:
        raise _malformed("must hold tokens as [rows, tokens, 3]")
    request = StatesRequest(torch.from_numpy(tokens))
    if "past_length" in tensors:
        length, past = tensors["past_length"], tensors["past_digests"]
        if length.shape != (1,) or length[0] < 1 or past.shape != (len(tokens), _DIGEST_BYTES):
            raise _malformed(f"must hold one positive past_length, and past_digests as [rows, {_DIGEST_BYTES}]")
        request = StatesRequest(request.tokens, int(length[0]), tuple(row.tobytes() for row in past))
    _check_size(len(tokens), request.past_length + tokens.shape[1], limits)
    _check_values(tokens, limits)
    return request


def encode_states(states: torch.Tensor) -> bytes:
    return safetensors.torch.save({"states": states.cpu().contiguous()})


def decode_states(body: bytes, request: StatesRequest) -> torch.Tensor:
    """Raises ValueError for a reply that does not answer `request`."""
    try:
        states = safetensors.torch.load(body)["states"]
    except (safetensors.SafetensorError, KeyError, RuntimeError) as error:
        raise ValueError("it holds no states") from error
    if not states.is_floating_point() or states.ndim < 3 or states.shape[:2] != request.tokens.shape[:2]:
        raise ValueError("its states have the wrong type or shape")
    return states


def _tensors(body: bytes) -> dict[str, np.ndarray]:
    """In NumPy, since each call into torch hands the interpreter to the model's thread and must wait to get it back."""
    if int.from_bytes(body[:8], "little") > _LARGEST_HEADER_BYTES:
        raise _malformed(f"must be safetensors with a header of at most {_LARGEST_HEADER_BYTES:,} bytes")
    try:
        entries = safetensors.deserialize(body)
    except safetensors.SafetensorError as error:
        raise _malformed("must be whole safetensors") from error
    tensors = {}
    for name, entry in entries:
        if name not in _DTYPES or entry["dtype"] != _DTYPES[name][0] or not entry["data"] or len(entry["shape"]) > 3:
            raise _malformed("may hold only tokens (I32), past_length (I32) and past_digests (U8), none empty")
        tensors[name] = np.frombuffer(entry["data"], _DTYPES[name][1]).reshape(entry["shape"])
    return tensors


def _check_size(rows: int, length: int, limits: Limits) -> None:
    for code, size, limit, what in (
        ("batch_too_large", rows, limits.max_batch, "rows"),
        ("too_long", length, limits.max_length, "tokens in a row"),
        ("too_many_tokens", rows * length, limits.max_batch_tokens, "tokens in all rows"),
    ):
        if size > limit:
            raise Refusal(400, code, f"The batch has {size:,} {what}, over the limit of {limit:,}. Send fewer.")


def _check_values(tokens: np.ndarray, limits: Limits) -> None:
    least, most = tokens.min((0, 1)).tolist(), tokens.max((0, 1)).tolist()
    # Positions are given for all of a request's tokens or for none.
    first_position = NOT_GIVEN if most[POSITION] == NOT_GIVEN else 0
    for column, name, first, last in (
        (ID, "token id", 0, limits.vocabulary_size - 1),
        (MASK, "mask entry", NOT_GIVEN, 1),
        (POSITION, "position", first_position, limits.max_length - 1),
    ):
        if not first <= least[column] <= most[column] <= last:
            raise Refusal(400, "out_of_range", f"A {name} is out of range. Keep each from {first} to {last:,}.")


def _malformed(rule: str) -> Refusal:
    return Refusal(400, "malformed_body", f"The body {rule}.")
