from dataclasses import replace

import numpy as np
import pytest

from holdback.auditing.geometry.spectrum import intrinsic_dimension
from holdback.papers.geometry import polar_cosine
from holdback.papers.toys import FIBERS, Fiber, TwoLayers


def curved(count, dimension, span=24):
    random = np.random.default_rng(0)
    content = random.uniform(-1, 1, (count, dimension))
    return np.sin(content @ random.normal(0, 0.4, (dimension, span)) + random.uniform(0, 6, span))


@pytest.mark.parametrize("dimension", [2, 3, 5])
def test_the_dimension_of_a_planted_surface(dimension):
    found = intrinsic_dimension(curved(2000, dimension, span=dimension + 4))
    assert found.two_nearest == pytest.approx(dimension, rel=0.2)
    assert (found.status, found.local_pca) in [("measured", dimension), ("too few samples", None)]


@pytest.mark.parametrize("count", [250, 1000])
def test_the_two_layer_toy_shows_its_bottleneck(count):
    toy = TwoLayers.draw(random := np.random.default_rng(1))
    logits = toy.logits(toy.inputs(random, count))[:, :100]
    found = intrinsic_dimension(logits @ np.linalg.svd(logits, full_matrices=False)[2][:40].T)
    assert (found.local_pca, found.bottleneck) in [(7, 32), (8, 31)]


@pytest.mark.parametrize(
    "points",
    [curved(150, 3), np.tile(curved(100, 3), (10, 1)), np.random.default_rng(0).standard_normal((1000, 300))],
    ids=["few", "repeated", "more dimensions than neighbours"],
)
def test_too_few_samples_give_no_dimension(points):
    found = intrinsic_dimension(points)
    assert (found.status, found.local_pca, found.bottleneck) == ("too few samples", None, None)


@pytest.mark.parametrize("build", FIBERS)
def test_a_fiber_changes_the_weights_and_no_output(build):
    toy = TwoLayers.draw(random := np.random.default_rng(0))
    fiber, inputs = build(toy, random), toy.inputs(random, 100)
    assert any(not np.array_equal(own, vars(fiber.twin)[name]) for name, own in vars(toy).items())
    assert fiber.largest_difference(toy, inputs) < 1e-12


def test_a_change_on_the_support_does_show():
    toy = TwoLayers.draw(random := np.random.default_rng(0))
    changed = replace(toy, first=toy.first + 0.1 * toy.embedding[:, 0])
    assert Fiber("", changed).largest_difference(toy, toy.inputs(random, 100)) > 0.01


def test_only_the_true_form_is_normal_to_the_tangents():
    random = np.random.default_rng(0)
    axes, start, direction = random.standard_normal((6, 6)), *random.standard_normal((2, 6))

    def surface(inputs):
        return axes @ inputs / np.linalg.norm(inputs)

    assert polar_cosine(np.linalg.inv(axes @ axes.T), surface, start, direction) < 1e-5
    assert polar_cosine(np.eye(6), surface, start, direction) > 1e-2
