"""The flags of `guard`, besides those of its `GuardPolicy`."""

from dataclasses import dataclass

from holdback.settings.common import ListenSettings
from holdback.settings.flags import argument, with_default


@dataclass(frozen=True, kw_only=True)
class GuardSettings(ListenSettings):
    upstream: str = argument("Your server's address, such as `http://127.0.0.1:8080`.")
    port: int = with_default(ListenSettings, "port", 8081)
