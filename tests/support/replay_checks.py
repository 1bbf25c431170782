"""The same few tiny models are opened thousands of times, and the check of their replay is most of that work."""

from holdback.model.check import check_replay

FOLDERS = ("check", "plan", "provenance", "release", "verify")
"""Those whose tests open many models, and are not about opening them."""
_MOST_PARAMETERS = 10**6
_layer_outputs = {}


def once_for_each_model(weights, parts):
    """A model that has passed is not checked again while its class, config and every tensor are the same."""
    architecture = weights.architecture
    if architecture.parameters > _MOST_PARAMETERS:
        check_replay(weights, parts)
        return
    config = repr(architecture.config.to_dict() | {"_name_or_path": ""})
    model = (type(architecture.outline), config, architecture.dtype, architecture.device, weights.files.digest())
    if model not in _layer_outputs:
        check_replay(weights, parts)
        _layer_outputs[model] = architecture.layer_outputs
    architecture.layer_outputs = _layer_outputs[model]
