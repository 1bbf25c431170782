"""The training loop against a plain one, and across a restart."""

import functools

import pytest
import torch

from holdback.core.option_groups import LoadOptions
from holdback.core.process_group import ProcessGroup
from holdback.model.adapters import Lora
from holdback.model.batches import Batch
from holdback.model.opening import open_model
from holdback.model.stitching import StitchedModel
from holdback.training import trainer as checkpoints
from holdback.training.muon import orthogonalised
from holdback.training.objectives import NextTokenLoss
from holdback.training.schedule import Schedule, steps_by_rows, steps_by_tokens
from holdback.training.trainee import Hardware, Trainee
from holdback.training.trainer import DivergedError, Probe, Trainer, search_with_probes
from tests.support import plain, tiny

CPU = torch.device("cpu")
ROWS = tiny.random_rows(24)
STEPS = steps_by_rows(range(len(ROWS)), 4, "seed")
SCHEDULE = Schedule(1e-3, weight_decay=0.1, shape="cosine")


@pytest.fixture(scope="module")
def start(tiny_folder):
    weights = open_model(str(tiny_folder()), LoadOptions(device="cpu")).weights

    def make(layers=None, folder=None, device=CPU, muon_layers=(), **hardware):
        trainee = Trainee.of(StitchedModel.whole(weights), layers, Hardware(ProcessGroup(device), **hardware))
        objective = NextTokenLoss(ROWS, [0] * len(ROWS))
        return trainee, Trainer(trainee, objective, STEPS, SCHEDULE, folder, muon_layers=muon_layers)

    return make


def trained(trainee, trainer):
    trainer.run_to(len(STEPS))
    return trainee.gather()


@pytest.fixture(scope="module")
def plain_loop(tiny_folder):
    network = plain.load(tiny_folder())
    optimiser = torch.optim.AdamW(network.parameters(), 1e-3, betas=(0.9, 0.95), weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, len(STEPS))
    for step in STEPS:
        batch = Batch.of(ROWS, step, CPU)
        network(batch.ids, labels=batch.ids.masked_fill(~batch.real, -100)).loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimiser.step()
        scheduler.step()
        optimiser.zero_grad()
    return dict(network.named_parameters())


@pytest.mark.parametrize("hardware", [{}, {"micro_batch_tokens": 16}, {"recompute": True}])
def test_it_ends_where_a_plain_loop_does(start, plain_loop, hardware):
    torch.testing.assert_close(trained(*start(**hardware)), plain_loop, atol=2e-5, rtol=0)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_bfloat16_moves_the_weights_the_same_way(start, plain_loop, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a cuda device")
    before, after = start()[0].gather(), trained(*start(device=torch.device(device), bfloat16=True))
    ours, theirs = (torch.cat([(end[name] - before[name]).flatten() for name in before]) for end in (after, plain_loop))
    assert 0.98 < torch.cosine_similarity(ours, theirs, 0) < 1 - 1e-6


def test_only_the_chosen_layers_move_and_the_files_never(start, tiny_folder):
    file = tiny_folder() / "model.safetensors"
    content, before = file.read_bytes(), plain.load(tiny_folder()).state_dict()
    trainee, trainer = start([1])
    trainer.run_to(2)
    moved = {name for name, value in trainee.network.state_dict().items() if not torch.equal(value, before[name])}
    assert moved == {name for name in before if ".layers.1." in name}
    assert file.read_bytes() == content


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_lora_gathers_as_the_ordinary_weights_that_it_amounts_to(tiny_folder, family):
    weights = open_model(str(tiny_folder(family)), LoadOptions(device="cpu")).weights
    trainee = Trainee.of(StitchedModel.whole(weights), [0], Hardware(ProcessGroup(CPU)), Lora([2, 3], rank=2))
    Trainer(trainee, NextTokenLoss(ROWS, [0] * len(ROWS)), STEPS, Schedule(1e-2)).run_to(2)

    network, gathered, ids = plain.load(tiny_folder(family)), trainee.gather(), torch.tensor([ROWS[0]])
    assert not network.load_state_dict(gathered, strict=False).unexpected_keys
    torch.testing.assert_close(network(ids).logits, trainee.network(ids).logits, atol=1e-4, rtol=0)
    assert (
        torch.linalg.matrix_rank(
            gathered[name := max(gathered)] - plain.load(tiny_folder(family)).get_parameter(name), 1e-5
        )
        == 2
    )


def test_a_rate_can_be_scaled_for_some_parameters(start):
    trainee, before = start()[0], start()[0].gather()
    Trainer(trainee, NextTokenLoss(ROWS, [0] * 24), STEPS, Schedule(1e-2), rate_scales={"lm_head.weight": 0.1}).run_to(
        1
    )
    moved = {name: float((value - before[name]).abs().max()) for name, value in trainee.gather().items()}
    assert (moved["lm_head.weight"], moved["model.norm.weight"]) == pytest.approx((1e-3, 1e-2), rel=1e-3)


@pytest.mark.parametrize("muon_layers", [(), (0, 2)])
def test_a_restart_gives_the_same_bits(start, tmp_path, monkeypatch, muon_layers):
    start = functools.partial(start, muon_layers=muon_layers)
    monkeypatch.setattr(checkpoints, "LEAST_SECONDS_BETWEEN", 0)
    monkeypatch.setattr(checkpoints, "MOST_TIME_SHARE", float("inf"))
    _, first = start(folder=tmp_path)
    first.notes.append("kept")
    first.run_to(4)

    trainee, second = start(folder=tmp_path)
    assert (second.done, second.notes, len(list(tmp_path.iterdir()))) == (3, ["kept"], 1)
    torch.testing.assert_close(trained(trainee, second), trained(*start()), atol=0, rtol=0)


def test_a_gradient_that_is_not_finite_stops_it(start):
    trainee, trainer = start()
    trainee.trained["model.norm.weight"].data[0] = torch.inf
    with pytest.raises(DivergedError):
        trainer.run_to(1)


def test_steps_take_each_row_once_with_little_padding():
    rows = tiny.random_rows(500, longest=120)
    steps = steps_by_tokens(rows, range(20, 500), 512, "seed")
    padded = [len(step) * max(len(rows[row]) for row in step) for step in steps]
    assert sorted(row for step in steps for row in step) == list(range(20, 500))
    assert max(padded) <= 512
    assert sum(padded) < 1.05 * sum(map(len, rows[20:]))


@pytest.mark.parametrize(("lower", "chosen"), [(6.9, 3e-3), (6.5, 1e-3)])
def test_only_a_clear_win_moves_the_learning_rate_from_its_default(lower, chosen):
    finals = {3e-3: 7.0, 1e-3: lower}
    found = search_with_probes(3e-3, lambda rate, _: Probe(8, finals.get(round(rate, 6), 7.9)))
    assert found == pytest.approx(chosen)


def test_gpt2_trains_through_one_kernel_for_its_activation_and_stays_the_same_model(tiny_folder):
    weights = open_model(str(tiny_folder("gpt2")), LoadOptions(device="cpu")).weights
    trainee = Trainee.of(StitchedModel.whole(weights), None, Hardware(ProcessGroup(CPU)))
    ids = torch.tensor([ROWS[0]])
    assert isinstance(trainee.network.transformer.h[0].mlp.act, torch.nn.GELU)
    torch.testing.assert_close(trainee.network(ids).logits, plain.load(tiny_folder("gpt2"))(ids).logits)


@pytest.mark.parametrize("shape", [(24, 96), (96, 24), (32, 32)])
def test_muon_keeps_the_singular_vectors_and_evens_the_values(shape):
    generator = torch.Generator().manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape, generator=generator), full_matrices=False)
    values = torch.logspace(0, -1.2, min(shape))
    evened = left.T @ orthogonalised(1e-6 * left * values @ right) @ right.T
    torch.testing.assert_close(evened, evened.diagonal().diag(), atol=1e-3, rtol=0)
    assert 0.6 < evened.diagonal().min() < evened.diagonal().max() < 1.25
    assert not orthogonalised(torch.zeros(shape)).any()


def test_muon_moves_only_the_matrices_of_its_layers_otherwise_than_adamw(start):
    with_muon, without = start(muon_layers=[1]), start()
    for _, trainer in (with_muon, without):
        trainer.run_to(1)
    ours, theirs = with_muon[0].gather(), without[0].gather()
    differing = {name for name in ours if not torch.equal(ours[name], theirs[name])}
    assert differing == {name for name in ours if ".layers.1." in name and "norm" not in name}
