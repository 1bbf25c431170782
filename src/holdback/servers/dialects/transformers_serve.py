"""`transformers serve`."""

from holdback.servers.dialects.base import Dialect, Probes, SideRoute


class TransformersServe(Dialect):
    name = "transformers serve"
    extras = Probes(untried=(("generation_config", {"generation_config": 1}),))
    side_routes = (SideRoute("/v1/systemone", "unprobed_route"), SideRoute("/load_model", "weights_change"))
