"""The options of `serve`."""

import math
from dataclasses import dataclass
from pathlib import Path

from holdback.core.errors import InputError
from holdback.core.option_groups import ListenOptions, LoadOptions
from holdback.core.options import Options, argument, group, option
from holdback.trace.options import MARK_KL

_SPLIT, _WHOLE, _LIMITS = "Serving hidden states", "Serving answers", "Limits"
_FOR_STATES = ("verified", "accept_leak", "mark_kl", "cache_mib", "expiry")
_FOR_ANSWERS = ("adapter", "top_logprobs", "chat_template")


@dataclass(frozen=True, kw_only=True)
class ServeOptions(Options):
    MAIN = ("keys", "whole", "mark", "accept_leak", "port")

    private: str = argument(
        "A model or a PEFT adapter, as a folder or a hub name; or the private bundle that `split` wrote.",
        metavar="MODEL",
    )
    keys: str | None = option(None, "A TOML file of API keys and quotas. Needed off loopback.", takes="PATH")
    usage: str | None = option(
        None, "Where spent tokens are counted. Default: the keys' file + `.usage`.", takes="PATH"
    )
    show_usage: bool = option(False, "Print each key's quota and what it has spent, and start no server.")
    log_requests: bool = option(False, "Log every request, and not only refusals. No line holds a prompt or a key.")
    public: str | None = option(
        None, "The public bundle, for --whole or --mark. Default: the one beside the private.", takes="PATH"
    )
    whole: bool = option(False, "For a private bundle: run both halves here, and serve answers alone.", panel=_WHOLE)
    adapter: tuple[str, ...] = option((), "NAME=FOLDER of an adapter that you tuned on a split. Repeat.", panel=_WHOLE)
    top_logprobs: int = option(5, "The most log-probabilities at one position; 0 gives none.", panel=_WHOLE)
    chat_template: str | None = option(
        None, "A Jinja file to use in place of the model's chat template.", takes="PATH", panel=_WHOLE
    )
    verified: str | None = option(
        None, "The folder of a `check` or `verify` run that holds for this split.", takes="PATH", panel=_SPLIT
    )
    accept_leak: bool = option(False, "Start although customers may be able to copy the private layers.", panel=_SPLIT)
    mark: bool | str = option(
        False,
        "Mark what each key gets, so that a copy names it. For answers, give the folder that `mark --text` wrote. "
        "Hidden states need none.",
        takes="PATH",
        bare=True,
    )
    mark_kl: float = option(MARK_KL, "The most that the mark may cost, in nats a token.", panel=_SPLIT, positive=1)
    cache_mib: int = option(1024, "The memory for all conversations' caches.", panel=_SPLIT, between=(1, 2**24))
    expiry: float = option(
        600.0, "The seconds for which an idle conversation is kept.", panel=_SPLIT, positive=math.inf
    )
    max_batch: int = option(64, "The most rows, or choices, in a request.", panel=_LIMITS, between=(1, 2**16))
    max_length: int = option(
        8192, "The most tokens in a row, if the model takes as many.", panel=_LIMITS, between=(2, 2**24)
    )
    max_batch_tokens: int = option(
        32_768, "The most tokens in all rows. It sets the body's size.", panel=_LIMITS, between=(2, 2**26)
    )
    listen: ListenOptions = group(ListenOptions)
    base: str | None = option(
        None, "What an adapter is applied to, if the base that it names cannot be used.", panel="Model", takes="PATH"
    )
    loading: LoadOptions = group(LoadOptions)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.keys:
            self.refuse(("usage", "show_usage"), "counts tokens by key, and there are no keys", "Add --keys FILE.")
            self.refuse(("mark",), "gives each key its own mark, and there are no keys", "Add --keys FILE.")

    def check_for_answers(self) -> None:
        if self.mark in (True, ""):
            raise InputError(
                "--mark needs a folder to mark answers",
                "Give it the --out folder of `holdback mark MODEL --text --data FILE --out DIR`.",
            )
        if self.mark and self.top_logprobs:
            self.refuse(("top_logprobs",), "would give out log-probabilities, which --mark does not mark")

    def check_for_model(self) -> None:
        """A model or an adapter that was not split. Only its answers are served."""
        self.refuse((*_FOR_STATES, "public"), f"is for a split, and {self.private} is no private bundle")
        self.refuse(
            ("adapter",),
            "takes only adapters that a split's private bundle has sealed, since others' weights could be built to "
            "read the model out",
            "Admit a customer's with `holdback customer add NAME --model MODEL --adapter DIR`. Give your own in place "
            "of the model.",
        )

    def check_for_bundle(self) -> None:
        self.refuse(("base", "tokenizer", "allow_pickle"), "does nothing with a private bundle")
        if self.whole:
            self.refuse(_FOR_STATES, "does nothing with --whole", "Leave one out.")
            return
        self.refuse(_FOR_ANSWERS, "does nothing without --whole", "Add --whole, or leave it out.")
        if not self.mark:
            self.refuse(("public",), "does nothing without --whole", "Add --whole or --mark, or leave it out.")
            self.refuse(("mark_kl",), "does nothing without --mark")
        if isinstance(self.mark, str):
            raise InputError(
                "--mark takes a folder only for answers, and a split gives hidden states",
                "Give --mark alone, or add --whole.",
            )
        if not (self.verified or self.accept_leak):
            raise InputError(
                "Serving hidden states lets any customer fit a copy of the private layers to them",
                "Use --whole, which serves answers alone; or give --verified the folder of a `holdback check` run that "
                "holds for this split; or pass --accept-leak.",
            )

    @property
    def usage_path(self) -> Path | None:
        return Path(self.usage or f"{self.keys}.usage").expanduser() if self.keys else None
