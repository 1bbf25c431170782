"""The closed-form step of a boundary fit, against planted weights."""

import pytest
import torch

from holdback.attacks.least_squares import LeastSquares
from holdback.attacks.losses import HiddenStateLoss
from holdback.core.option_groups import LoadOptions
from holdback.core.process_group import ProcessGroup
from holdback.model.opening import open_model
from holdback.model.stitching import StitchedModel
from holdback.training.objectives import RowStates
from holdback.training.trainee import Hardware, Trainee
from holdback.training.trainer import mean_loss
from tests.support import plain, tiny

ROWS = tiny.random_rows(160)
EVERY_ROW = range(len(ROWS))
LAYER = 1


@pytest.fixture
def damaged(tiny_folder, tmp_path):
    """A model in which one module is wrong, with the states that the right one hands on."""

    def make(family, module):
        folder = tiny_folder(family)
        network, states = plain.load(folder), RowStates(tmp_path, ROWS)
        with torch.no_grad():
            wanted = [network(torch.tensor([row]), output_hidden_states=True).hidden_states[LAYER + 1] for row in ROWS]
        (block,) = states.blocks
        states.write(block, [each[0] for each in wanted])

        weights = open_model(str(folder), LoadOptions(device="cpu")).weights
        trainee = Trainee.of(StitchedModel.whole(weights), [LAYER], Hardware(ProcessGroup(torch.device("cpu"))))
        weight = weights.architecture.layers(trainee.network)[LAYER].get_submodule(module).weight
        true = weight.detach().clone()
        weight.data = true.std() * torch.randn(true.shape, generator=torch.Generator().manual_seed(0))
        objective = HiddenStateLoss(ROWS, {LAYER: states})
        solver = LeastSquares(trainee, objective, objective.handed_on)
        return solver, lambda: mean_loss(trainee, objective, EVERY_ROW), weight, true

    return make


@pytest.mark.parametrize(
    ("family", "module"), [("llama", "mlp.down_proj"), ("gpt2", "mlp.c_proj"), ("gpt_neox", "mlp.dense_4h_to_h")]
)
def test_it_finds_the_last_modules_weights_and_can_be_undone(damaged, family, module):
    solver, loss, weight, true = damaged(family, module)
    before, wrong = loss(), weight.detach().clone()
    solver.solve(EVERY_ROW)
    assert loss() < before / 100
    # The ridge leaves alone the directions that the inputs hardly take.
    assert (weight - true).norm() < 0.5 * (wrong - true).norm()
    solver.undo()
    assert torch.equal(weight, wrong)


@pytest.mark.parametrize("family", ["gemma2", "mixtral"])
def test_it_never_does_harm_where_a_layer_ends_otherwise(damaged, family):
    solver, loss, _, _ = damaged(family, "self_attn.v_proj")
    before = loss()
    solver.solve(EVERY_ROW)
    assert loss() <= before


def test_weights_that_are_not_finite_are_left_alone(damaged):
    solver, _, weight, _ = damaged("llama", "mlp.down_proj")
    weight.data[0, 0] = torch.inf
    solver.solve(EVERY_ROW)
    assert int((~weight.isfinite()).sum()) == 1
