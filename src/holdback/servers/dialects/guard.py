"""holdback's own guard, which is also in front of `serve --whole`."""

from types import MappingProxyType

from holdback.servers.dialects.base import HARMLESS_CAP, Dialect


class Guard(Dialect):
    name, refusal = "guard", b'"unknown_route"'
    fixes = MappingProxyType(
        {
            "top_k": f"Start the guard with --top-logprobs {HARMLESS_CAP} or less.",
            "bias_only": "Start the guard without --bias-tokens, or limit each caller to far fewer requests.",
            "sampler": "Upgrade the guard. If the server has a fixed seed, drop it, or give the guard --close-route.",
            "choice": "Start the guard without --allow-schemas.",
            "tool_schema": "Upgrade the guard, and start it without --allow-schemas.",
            "embeddings": "Start the guard without --allow-embeddings.",
        }
    )

    def fix(self, channel: str, root: str) -> str:
        return self.fixes.get(channel, "Start the guard without --allow-field, which passes fields unchecked.")
