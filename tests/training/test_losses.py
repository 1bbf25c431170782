"""The chunked losses against autograd and transformers' own loss."""

import pytest
import torch
from transformers import AutoTokenizer

from holdback.core.option_groups import LoadOptions
from holdback.core.process_group import ProcessGroup
from holdback.data import load_corpus
from holdback.model.batches import Batch
from holdback.model.head import Head, read_head
from holdback.model.opening import open_model
from holdback.model.states import capture_states
from holdback.model.stitching import StitchedModel
from holdback.model.weights import RandomInit
from holdback.training.head_loss import Teacher, head_loss
from holdback.training.objectives import (
    DistillationLoss,
    FromCachedStates,
    NextTokenLoss,
    RowStates,
    VocabularySampler,
    is_worth_sampling,
)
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
    teacher = Teacher(Head(torch.randn(50, 5), None, scale, cap), torch.randn(37, 5))
    targets = teacher.head.logits(teacher.states).softmax(-1) if soft else torch.randint(50, (37,))

    expected = torch.nn.functional.cross_entropy(head.logits(states), targets, reduction="sum")
    found = head_loss(head, states, teacher if soft else targets)

    with torch.no_grad():
        torch.testing.assert_close(head_loss(head, states, teacher if soft else targets), expected)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(torch.autograd.grad(found / 7, inputs), torch.autograd.grad(expected / 7, inputs))


@pytest.mark.parametrize("soft", [False, True])
def test_a_bfloat16_head_keeps_the_gradient_where_logits_share_a_huge_part(soft):
    torch.manual_seed(0)
    states, weight = (torch.randn(count, 16) + 20 * torch.randn(16) for count in (200, 300))
    bias = -(weight - weight.mean(0)) @ states.mean(0)
    head, states = Head(weight.requires_grad_(), bias), states.requires_grad_()
    targets = Teacher(head, states.detach() + 0.3 * torch.randn(200, 16)) if soft else torch.randint(300, (200,))

    exact, lowered = (
        torch.autograd.grad(head_loss(head, states, targets, bfloat16=lower), [states, weight])
        for lower in (False, True)
    )
    assert all(0 < (ours - true).norm() / true.norm() < 0.1 for ours, true in zip(lowered, exact, strict=True))


def test_cached_states_give_the_gradients_of_the_whole_pass(tiny_folder, tmp_path):
    model, rows = open_model(str(tiny_folder()), LoadOptions(device="cpu")), tiny.random_rows(4)
    states, whole = RowStates(tmp_path, rows), NextTokenLoss(rows, [0] * 4)
    states.write(states.blocks[0], capture_states(model.weights, model.parts, rows, [1])[1])
    trainee = Trainee.of(StitchedModel.whole(model.weights), [2], Hardware(ProcessGroup(CPU)))

    def gradients(objective):
        loss = trainee.run(lambda: objective.loss(trainee, Batch.of(rows, range(4), CPU)))
        return torch.autograd.grad(loss, list(trainee.trained.values()))

    expected = gradients(whole)
    trainee.network.model.layers[1].forward = None
    torch.testing.assert_close(gradients(FromCachedStates(whole, 1, states)), expected, atol=1e-4, rtol=1e-4)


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


def test_a_sample_of_the_vocabulary_gives_nearly_the_whole_gradient_and_none_to_a_perfect_copy(tmp_path):
    # Only its first and last layers, since sampling pays where the head outweighs the layers.
    network = plain.load("distilbert/distilgpt2")
    del network.transformer.h[1:5]
    network.config.n_layer = 2
    network.save_pretrained(tmp_path / "model")
    AutoTokenizer.from_pretrained("distilbert/distilgpt2").save_pretrained(tmp_path / "model")
    model = open_model(str(tmp_path / "model"), LoadOptions(device="cpu"))
    rows = [each.ids for each in load_corpus([], model.tokenizer, rows=16, max_tokens=48, seed=0).examples]
    states, whole = RowStates(tmp_path, rows), StitchedModel.whole(model.weights)
    states.write(states.blocks[0], capture_states(model.weights, model.parts, rows, ["head"])["head"])
    exact = DistillationLoss(rows, read_head(model.architecture, model.parts.shell(model.weights)), states)
    step = range(8, 16)
    sampled = VocabularySampler(exact)(step)

    def gradient(stitched, objective):
        trainee = Trainee.of(stitched, [0], Hardware(ProcessGroup(CPU)))
        trainee.run(lambda: objective.loss(trainee, Batch.of(rows, step, CPU))).backward()
        return torch.cat([parameter.grad.flatten() for parameter in trainee.trained.values()])

    damaged = whole.replacing([0], RandomInit(model.architecture, 0))
    found, wanted = gradient(damaged, sampled), gradient(damaged, exact)
    assert is_worth_sampling(model.architecture, exact)
    assert len(sampled.sample.ids) < model.architecture.vocabulary_size / 8
    assert torch.cosine_similarity(found, wanted, dim=0) > 0.9
    assert gradient(whole, sampled).norm() < 1e-2 * wanted.norm()
    assert torch.equal(sampled.sample.ids, VocabularySampler(exact)(step[::-1]).sample.ids)
