"""The chunked losses against autograd and transformers' own loss."""

import pytest
import torch

from holdback.model.batches import Batch
from holdback.model.head import Head
from holdback.model.opening import open_model
from holdback.model.options import LoadOptions
from holdback.model.stitching import StitchedModel
from holdback.run.process_group import ProcessGroup
from holdback.training.head_loss import head_loss
from holdback.training.objectives import NextTokenLoss
from holdback.training.trainee import Hardware, Trainee
from tests.support import plain, tiny

CPU = torch.device("cpu")


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize(("scale", "cap", "biased"), [(1, None, False), (0.3, None, True), (2, 1.5, True)])
def test_the_head_loss_equals_autograds(monkeypatch, soft, scale, cap, biased):
    monkeypatch.setattr(Head, "chunk_tokens", 10)
    torch.manual_seed(0)
    states, weight, bias = (torch.randn(*shape, requires_grad=True) for shape in [(37, 8), (50, 8), (50,)])
    head, inputs = Head(weight, bias if biased else None, scale, cap), [states, weight, bias][: 2 + biased]
    targets = torch.randn(37, 50).softmax(-1) if soft else torch.randint(50, (37,))

    expected = torch.nn.functional.cross_entropy(head.logits(states), targets, reduction="sum")
    found = head_loss(head, states, targets.__getitem__ if soft else targets)

    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(torch.autograd.grad(found / 7, inputs), torch.autograd.grad(expected / 7, inputs))


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_familys_gradients_equal_transformers_own(tiny_folder, family):
    rows = [row for row in tiny.random_rows(4) if len(row) > 3]
    objective, batch = NextTokenLoss(rows, [3] * len(rows)), Batch.of(rows, range(len(rows)), CPU)
    network = plain.load(tiny_folder(family))
    labels = batch.ids.masked_fill(~batch.real | (torch.arange(batch.ids.shape[1]) < 3), -100)
    network(batch.ids, attention_mask=batch.real.long(), labels=labels, use_cache=False).loss.backward()

    weights = open_model(str(tiny_folder(family)), LoadOptions(device="cpu")).weights
    trainee = Trainee.of(StitchedModel.whole(weights), None, Hardware(ProcessGroup(CPU), recompute=True))
    counted = sum(map(objective.counted_tokens, range(len(rows))))
    (trainee.run(lambda: objective.loss(trainee, batch)) / counted).backward()

    found = {name: parameter.grad for name, parameter in trainee.trained.items()}
    expected = {name: parameter.grad for name, parameter in network.named_parameters()}
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-3)
