"""The options of `audit`."""

from dataclasses import dataclass

from holdback.core.errors import InputError
from holdback.core.option_groups import BaseOptions, LoadOptions, ServerOptions, require_scheme, seed_option
from holdback.core.options import Options, argument, group, option

_MODEL_ONLY = ("defences", "logits", "save_layer", "dtype")
_SERVER_ONLY = (*ServerOptions.offered(), "weights", "price", "dry_run")


@dataclass(frozen=True, kw_only=True)
class AuditOptions(Options):
    MAIN = ("weights", "base", "authorized")

    target: str = argument("A hub name, a folder, or your server's address, such as `http://127.0.0.1:8080/v1`.")
    base: BaseOptions = group(BaseOptions, only=("base",))
    full: bool = option(False, "Also fit the ellipsoid, which gives the layer up to a rotation.")
    defences: bool = option(False, "Repeat the audit of a model under noise, rounding and top-k.")
    logits: bool = option(False, "Let a model give logits, not log-probabilities.")
    save_layer: bool = option(False, "Write the recovered layer to the run folder, as safetensors.")
    adversary_budget: int = option(10**10, "How many requests an outsider can afford.", between=(1, 10**18))
    seed: int = seed_option()
    server: ServerOptions = group(ServerOptions)
    weights: str | None = option(
        None,
        "Check the recovery against the served model: a hub name, a folder or a GGUF file.",
        panel="Server",
        takes="PATH",
    )
    price: float | None = option(
        None, "Dollars per million tokens, to give costs in money.", panel="Server", positive=1e9
    )
    dry_run: bool = option(False, "Send only the probes, and print the costs.", panel="Server")
    loading: LoadOptions = group(LoadOptions)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.target:
            raise InputError("There is nothing to audit", "Name a model or give a server's address.")
        require_scheme(self.target)
        if self.is_server:
            self.refuse(_MODEL_ONLY, "is for the audit of a model")
            if not self.weights:
                self.refuse(("base",), "needs --weights, the served model that it is compared with")
        else:
            self.refuse(_SERVER_ONLY, "is for the audit of a server, whose address starts with http:// or https://")

    @property
    def is_server(self) -> bool:
        return "://" in self.target
