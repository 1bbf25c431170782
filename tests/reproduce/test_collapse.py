import json
import math

import numpy as np
import pytest
import torch

from holdback.core.progress import SILENT
from holdback.decide.plan.options import PlanOptions
from holdback.papers import collapse
from holdback.papers.collapse_theorem import BOUND, HEAD_WIDTH, TOKENS, WIDTH, Layer, construct, spread, spreads
from holdback.papers.options import ReproductionOptions
from tests.support import plain
from tests.support.opening import examples_of, victim_of


def test_the_layer_is_residual_attention():
    layer = Layer.draw(random := np.random.default_rng(0))
    states = random.standard_normal((TOKENS, WIDTH))
    unit = states / np.linalg.svd(states)[1][0]
    query, key, value = (torch.tensor(part)[None] for part in (unit @ layer.query, unit @ layer.key, states))
    attended = torch.nn.functional.scaled_dot_product_attention(query, key, value)[0]
    assert np.allclose(layer(states), states + attended.numpy())


def test_the_construction_attains_its_beta_within_the_bound():
    proof = construct()
    half = BOUND**2 / math.sqrt(HEAD_WIDTH) / 2
    assert np.linalg.norm(proof.layer.query, 2) == pytest.approx(BOUND)
    assert proof.beta == pytest.approx(2 * math.sinh(half) / (2 * math.cosh(half) + TOKENS - 2))
    assert np.allclose(proof.layer(proof.states), (1 + proof.beta) * proof.states)


def test_uniform_attention_halves_the_differences_between_tokens():
    uniform = Layer(np.zeros((WIDTH, HEAD_WIDTH)), np.zeros((WIDTH, HEAD_WIDTH)))
    found = spreads([uniform] * 20, np.random.default_rng(0).standard_normal((TOKENS, WIDTH)))
    assert found[-1] / found[-2] == pytest.approx(0.5)
    assert (spread(np.ones((3, 2))), spread(np.array([[1.0], [-1.0]]))) == (0, 1)


def test_a_trained_models_curves_are_those_of_the_whole_model(tiny_folder):
    folder = str(tiny_folder())
    outcome = collapse.measure(ReproductionOptions(name="collapse", model=folder), SILENT)
    options = PlanOptions.of({"model": folder, "max_tokens": 40})
    model = victim_of(options)
    rows = [example.ids for example in examples_of(options, model, 6)]

    def final_spread(layers):
        network, states = plain.with_layers(folder, model.architecture, layers), []
        network.model.norm.register_forward_pre_hook(lambda _, args: states.append(args[0][0, 1:].numpy()))
        for row in rows:
            plain.log_probabilities(network, row)
        return np.mean([spread(each) for each in states])

    unmodified, replaced = outcome.figures[1].series
    assert unmodified.y[0] == pytest.approx(final_spread({}), abs=1e-4)
    expected = [final_spread({index: model.architecture.fresh_layer(0, index)}) for index in range(4)]
    assert replaced.y == pytest.approx(expected, abs=1e-4)


def test_the_command_finds_no_transition(command, tiny_folder, tmp_path):
    done = command(f"reproduce collapse --model {tiny_folder()} --json --out run")
    claims = {claim["name"]: claim["agreement"] for claim in json.loads(done.out)["claims"]}
    assert done.code == 0
    assert [name for name, agreement in claims.items() if agreement == "agrees" and name != "trained"] == [
        "early_random",
        "late",
    ]
    assert "Disagrees: Collapse changes with α" in (tmp_path / "run" / "report.html").read_text()
