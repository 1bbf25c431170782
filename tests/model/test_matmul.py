"""The faster matrix products against torch's own."""

import pytest
import torch
from transformers.pytorch_utils import Conv1D

from holdback.model import devices

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.mark.parametrize(
    "make", [lambda: torch.nn.Linear(256, 384), lambda: torch.nn.Linear(256, 384, bias=False), lambda: Conv1D(384, 256)]
)
def test_values_and_gradients_equal_torchs(make, monkeypatch):
    monkeypatch.setattr(devices, "_AVAILABLE", True)
    torch.manual_seed(0)
    layer, inputs = make(), torch.randn(3, 64, 256, requires_grad=True)

    def run():
        output = layer(inputs).relu_()
        return output, *torch.autograd.grad(output.square().sum(), [inputs, *layer.parameters()])

    expected = run()
    with devices.fast_matmul(torch.device("cpu")):
        found = run()
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-3)
