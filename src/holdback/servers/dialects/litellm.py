"""LiteLLM's gateway."""

from holdback.servers.dialects.base import Dialect, SideRoute


class LiteLlm(Dialect):
    name = "LiteLLM"
    # It forwards all that lies under these prefixes, past its own checks of fields.
    side_routes = (SideRoute("/vllm/v1/models", "unprobed_route"), SideRoute("/openai/v1/models", "unprobed_route"))
