"""Which server `audit` or `match` met, and what they sent to it."""

from dataclasses import dataclass
from typing import Literal

ServerKind = Literal["llama.cpp", "vLLM", "SGLang", "Ollama", "TGI", "guard"]


@dataclass(frozen=True, kw_only=True)
class Traffic:
    requests: int
    """Retries and resumed answers included."""
    resumed: int
    """The answers that came from an earlier run's journal."""
    tokens: int
    """As the server counted them."""
