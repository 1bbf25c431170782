"""One code path for every family, against transformers' own loading and forward pass."""

import functools

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from holdback.core.option_groups import LoadOptions
from holdback.model.head import read_head
from holdback.model.opening import open_model
from holdback.model.scoring import score_models, scored_tokens
from holdback.model.stitching import StitchedModel
from holdback.model.weights import RandomInit
from tests.support import plain, tiny

ROWS = tiny.random_rows(5)
TOKENS = scored_tokens(ROWS)
pytestmark = pytest.mark.parametrize("family", tiny.EVERY)


@functools.cache
def opened(folder, stream=False):
    return open_model(str(folder), LoadOptions(device="cpu", stream=stream))


def test_scores_equal_a_plain_loop(family, tiny_folder):
    folder = tiny_folder(family)
    model = opened(folder)
    architecture, victim = model.architecture, StitchedModel.whole(model.weights)
    fresh = RandomInit(architecture, 5)
    expected = {victim: plain.load(folder), StitchedModel.whole(fresh): plain.wholly_fresh(folder, architecture, 5)}
    for layers in [(0,), (0, 1), (0, 1, 2), (1,), (3,)]:
        drawn = {index: fresh.layer(index) for index in layers}
        expected[victim.replacing(layers, fresh)] = plain.with_layers(folder, architecture, drawn)

    scores = score_models(list(expected), ROWS, model.parts, reference=victim)

    for stitched, network in expected.items():
        np.testing.assert_allclose(scores[stitched].loss / TOKENS, plain.row_losses(network, ROWS) / TOKENS, atol=1e-4)
        divergences = plain.row_divergences(expected[victim], network, ROWS)
        np.testing.assert_allclose(scores[stitched].divergence / TOKENS, divergences / TOKENS, atol=1e-4)
    assert len({round(score.loss.sum(), 5) for score in scores.values()}) == len(expected)


def test_streaming_gives_the_same_numbers(family, tiny_folder):
    def losses(model):
        victim = StitchedModel.whole(model.weights)
        stitched_models = [victim, victim.replacing([0], RandomInit(model.architecture, 0))]
        return [score.loss for score in score_models(stitched_models, ROWS, model.parts).values()]

    streamed = opened(tiny_folder(family), stream=True)
    assert streamed.parts.streams
    np.testing.assert_array_equal(losses(streamed), losses(opened(tiny_folder(family))))


def test_fresh_parts_are_drawn_like_a_new_models(family, tiny_folder):
    """Constants must be equal, and random tensors alike in mean and spread."""
    architecture = opened(tiny_folder(family)).architecture
    ours = {name: value for name, value in architecture.fresh_shell(0).named_parameters() if not value.is_meta}
    for index in range(architecture.depth):
        ours |= dict(architecture.fresh_layer(0, index).named_parameters(f"{architecture.layers_path}.{index}"))
    torch.manual_seed(1)
    first, second = (dict(AutoModelForCausalLM.from_config(tiny.config_of(family)).named_parameters()) for _ in "ab")

    assert ours.keys() == first.keys()
    for name, value in first.items():
        if torch.equal(value, second[name]):
            assert torch.equal(ours[name], value), name
        elif value.numel() >= 64:
            slack = 6 / value.numel() ** 0.5
            assert abs(ours[name].mean() - value.mean()) < slack * value.std(), name
            assert abs(ours[name].std() / value.std() - 1) < slack, name
        else:
            assert ours[name].isfinite().all(), name


def test_drawing_a_layer_leaves_the_trained_weights_alone(family, tiny_folder):
    model = opened(tiny_folder(family))
    architecture = model.architecture
    kept = {"": model.parts.shell(model.weights)}
    kept |= {f"{architecture.layers_path}.{i}.": model.parts.layer(model.weights, i) for i in range(4)}
    architecture.fresh_layer(0, 0)
    architecture.fresh_shell(0)

    held = {
        prefix + name: value
        for prefix, part in kept.items()
        for name, value in part.state_dict().items()
        if not value.is_meta
    }
    expected = plain.load(tiny_folder(family)).state_dict()
    assert held.keys() == expected.keys()
    assert all(torch.equal(held[name], value) for name, value in expected.items())


def test_the_logit_transform_is_measured(family, tiny_folder):
    model = opened(tiny_folder(family))
    head = read_head(model.architecture, model.parts.shell(model.weights))
    assert head.scale == pytest.approx({"cohere": 0.0625, "granite": 1 / 3}.get(family, 1))
    assert head.cap == (2.0 if family == "gemma2" else None)
    assert (head.bias is not None) == (family == "phi")
