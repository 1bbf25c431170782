"""Weights laid out once for the products of decoding, which have few rows.

On a CPU such a product spends much of its time rearranging the weights, unless they are in the kernel's order already.
"""

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from holdback.model.architecture import Architecture
from holdback.model.devices import HAS_ONEDNN, fuse_activations
from holdback.model.internals import Network

_MOST_PACKED_PARAMETERS = 2**29
"""Packed weights are a second copy, which a larger model goes without."""
_SMALL_MATRIX = 2**19
_LEAST_PRODUCTS = 2**24
"""With a small matrix and fewer multiplications than this, a call to oneDNN costs more than it saves."""
_USUAL_ROWS = 64
_CAN_PACK = HAS_ONEDNN and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")


def packed_bytes(architecture: Architecture, dtype: torch.dtype) -> int:
    """About what `pack_for_decoding` adds to the memory of a model."""
    is_copied = architecture.parameters <= _MOST_PACKED_PARAMETERS and _suits(dtype, architecture.device)
    return architecture.parameters * dtype.itemsize if is_copied else 0


def pack_for_decoding(network: Network) -> Network:
    """The same network, at the same precision. It can no longer be trained, moved or given other weights."""
    fuse_activations(network)
    copies = sum(parameter.numel() for parameter in network.parameters()) <= _MOST_PACKED_PARAMETERS
    for module in network.modules():
        is_plain = type(module) in (nn.Linear, Conv1D) and "forward" not in vars(module)
        if not is_plain or not _suits(module.weight.dtype, module.weight.device):
            continue
        weight = module.weight.detach()
        if type(module) is Conv1D:
            # It stores the transpose of a linear layer's weights, which oneDNN reads slowly.
            weight = weight.T
            if not copies:
                weight = weight.contiguous()
                module.weight.data = weight.T
        module.forward = _Product(weight, module.bias, copies=copies)
    return network


def _suits(dtype: torch.dtype, device: torch.device) -> bool:
    return _CAN_PACK and device.type == "cpu" and dtype == torch.float32


class _Product:
    """inputs @ weight.T + bias, with no gradient."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None, *, copies: bool) -> None:
        self._bias = None if bias is None else bias.detach()
        self._outputs = len(weight)
        self._for_onednn = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS) if copies else weight
        self._small = None
        if weight.numel() < _SMALL_MATRIX:
            self._small = weight.T.contiguous().T if copies else weight

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        if self._small is not None and inputs.numel() * self._outputs < _LEAST_PRODUCTS:
            return nn.functional.linear(inputs, self._small, self._bias)
        output: torch.Tensor = torch.ops.mkldnn._linear_pointwise(
            inputs.contiguous(), self._for_onednn, self._bias, "none", [], ""
        )
        return output
