"""Adding each key's text mark to its requests, as a `logit_bias` that the caller never sees."""

import dataclasses
import functools
from pathlib import Path

from holdback.guarding import sampling
from holdback.guarding.asgi import Json, Scope
from holdback.guarding.auth import CUSTOMER
from holdback.guarding.bias_proof import BiasProof
from holdback.guarding.options import GuardPolicy
from holdback.guarding.requests import Admitted, Part
from holdback.guarding.secret_files import mark_secret
from holdback.guarding.text_mark import TextMark, read_text_mark
from holdback.guarding.upstream import Upstream

_KEPT_PATTERNS = 1024
_PENALISED_TOKENS = 64
"""llama.cpp's default."""


class Marker:
    def __init__(self, mark: TextMark, secret: str) -> None:
        self.mark = mark
        self.proof: BiasProof | None = None
        """Only holdback's own server, which always applies a bias, needs none."""

        # A pattern needs only the key's name, so a key that is added later has one too.
        @functools.lru_cache(_KEPT_PATTERNS)
        def bias_of(name: str) -> Json:
            return {str(token): value for token, value in mark.bias(secret, name).items()}

        self._bias_of = bias_of

    @classmethod
    def read(cls, folder: str, keys: str | None) -> "Marker":
        return cls(read_text_mark(Path(folder).expanduser()), mark_secret(keys))

    async def require_proof(self, scope: Scope, request: Admitted, upstream: Upstream) -> None:
        """Refuses a request whose pattern the server would drop."""
        if self.proof:
            await self.proof.require(scope, request.body.get("model"), await upstream.identity(scope))

    def marked(self, scope: Scope, parts: list[Part], seed_key: bytes) -> list[Part]:
        """The parts of a request that samples, with its key's pattern."""
        name = scope[CUSTOMER].name
        marked = []
        for part in parts:
            # First, so that a server which quotes only the ends of a body names the field wherever it shows a value.
            body = {"logit_bias": None, **part.body}
            body["logit_bias"] = self._bias_of(name)
            if "seed" in body:
                # With one draw for two keys, their answers would differ only where their patterns do.
                body["seed"] = sampling.keyed_seed([body["seed"], name], seed_key)
            marked.append(dataclasses.replace(part, body=body))
        return marked


def narrow_penalties(request: Admitted) -> None:
    """llama.cpp penalises the prompt's tokens too, so over a long window a prompt is a bias of the caller's own."""
    if not 0 <= request.settings.get("repeat_last_n", 0) <= _PENALISED_TOKENS:
        request.set("repeat_last_n", _PENALISED_TOKENS)


def without_unmarked_targets(policy: GuardPolicy) -> GuardPolicy:
    """Log-probabilities are taken before the bias on most servers, and embeddings always are."""
    return dataclasses.replace(policy, top_logprobs=0, allow_embeddings=False)
