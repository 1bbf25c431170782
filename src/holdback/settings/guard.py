"""The flags of `guard`, besides those of its `GuardPolicy`."""

import re
from dataclasses import dataclass

from holdback.errors import InputError
from holdback.settings.common import ListenSettings
from holdback.settings.flags import argument, option, with_default

_KEYS = "Keys"


@dataclass(frozen=True, kw_only=True)
class GuardSettings(ListenSettings):
    upstream: str = argument("Your server's address, such as `http://127.0.0.1:8080`.")
    port: int = with_default(ListenSettings, "port", 8081)
    cors_origin: tuple[str, ...] = option(
        (), "Let web pages of this origin call it, or `*`. Default: your server decides.", panel="Network"
    )
    keys: str | None = option(
        None, "A TOML file of API keys and quotas. Your server's own key is then HOLDBACK_UPSTREAM_KEY.", panel=_KEYS
    )
    usage: str | None = option(None, "Where spent tokens are counted. Default: the keys' file + `.usage`.", panel=_KEYS)
    requests_per_minute: int = option(600, "The rate of a key that states none.", panel=_KEYS, between=(1, 10**9))
    slots: int = option(
        4, "How many choices your server writes at once. Busy keys share them equally.", panel=_KEYS, between=(1, 2**16)
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.keys:
            self.refuse(
                ("usage", "requests_per_minute", "slots"), "applies to keys, and there are none", "Add --keys FILE."
            )
        for origin in self.cors_origin:
            if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9.:\[\]_-]+", origin):
                fix = "Write it as a browser sends it, such as https://chat.example.com: small letters, and no path."
                raise InputError(f"--cors-origin is {origin[:80]!r}", fix)
