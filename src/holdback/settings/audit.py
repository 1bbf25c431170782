"""The flags of `audit`."""

import re
from dataclasses import dataclass, fields
from pathlib import Path

from holdback.errors import InputError
from holdback.settings.common import ConnectionSettings, LoadSettings, SeedFlag
from holdback.settings.flags import argument, option

ADVERSARY_BUDGET = 10**10

_BARE_ADDRESS = re.compile(r"[\w.-]+:\d+(/|$)")
_MODEL_ONLY = ("defences", "logits", "save_layer", "dtype")


@dataclass(frozen=True, kw_only=True)
class ServerAuditSettings(ConnectionSettings):
    weights: str | None = option(
        None, "Check the recovery against the served model: a hub name, a folder or a GGUF file.", panel="Server"
    )
    price: float | None = option(
        None, "Dollars per million tokens, to give costs in money.", panel="Server", positive=1e9
    )
    dry_run: bool = option(False, "Send only the probes, and print the costs.", panel="Server")


@dataclass(frozen=True, kw_only=True)
class AuditSettings(LoadSettings, ServerAuditSettings, SeedFlag):
    target: str = argument("A hub name, a folder, or your server's address, such as `http://127.0.0.1:8080/v1`.")
    base: str | None = option(None, "A public model that this one was tuned from. A head that it has is no loss.")
    full: bool = option(False, "Also fit the ellipsoid, which gives the layer up to a rotation.")
    defences: bool = option(False, "Repeat the audit of a model under noise, rounding and top-k.")
    logits: bool = option(False, "Let a model give logits, not log-probabilities.")
    save_layer: bool = option(False, "Write the recovered layer to the run folder, as safetensors.")
    adversary_budget: int = option(ADVERSARY_BUDGET, "How many requests an outsider can afford.", between=(1, 10**18))

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.target:
            raise InputError("There is nothing to audit", "Name a model or give a server's address.")
        if _BARE_ADDRESS.match(self.target) and not Path(self.target).exists():
            raise InputError("An address needs its scheme", "Give one such as http://localhost:8080/v1.")
        if self.is_server:
            self.refuse(_MODEL_ONLY, "is for the audit of a model")
            if not self.weights:
                self.refuse(("base",), "needs --weights, the served model that it is compared with")
        else:
            server_only = [field.name for field in fields(ServerAuditSettings)]
            self.refuse(server_only, "is for the audit of a server, whose address starts with http:// or https://")

    @property
    def bases(self) -> tuple[str, ...]:
        return (self.base,) if self.base else ()

    @property
    def is_server(self) -> bool:
        return "://" in self.target
