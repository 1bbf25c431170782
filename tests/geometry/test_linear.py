import numpy as np
import pytest

from holdback.auditing.geometry.alignment import align_affine, align_orthogonal
from holdback.auditing.geometry.arrays import centred
from holdback.auditing.geometry.linear import extend_layer, recover_linear
from tests.geometry.outputs import RECOVERABLE, WIDTH, bfloat16, log_probabilities, plant


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("case", RECOVERABLE)
def test_width_norm_and_layer(case, seed):
    layer, fault, tolerance = RECOVERABLE[case]
    planted = plant(seed, **layer)
    found = recover_linear(fault(planted.vectors))
    assert (found.status, found.hidden_size, found.norm) == ("found", WIDTH, planted.norm)
    assert align_affine(found.subspace.basis, planted.truth(found.columns)).relative < tolerance


def jittered(values):
    return values + 1e-4 * np.random.default_rng(0).standard_normal(values.shape)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("layer", "fault", "status"),
    [
        ({"rows": 20}, np.copy, "no gap"),
        ({"rows": 33}, np.copy, "no gap"),
        ({"rows": 20, "strong": 100}, np.copy, "no gap"),
        ({"rows": 20}, lambda z: np.tile(z, (40, 1)), "no gap"),
        ({"rows": 20}, lambda z: jittered(np.tile(z, (40, 1))), "no gap"),
        ({"tokens": 20}, lambda z: jittered(np.tile(z, (1, 8))), "no gap"),
        ({"tokens": WIDTH}, np.copy, "no gap"),
        ({"tokens": 20}, np.copy, "no gap"),
        ({"tokens": 5}, np.copy, "too few columns"),
        ({"rows": 5}, np.copy, "too few rows"),
        ({"rows": 0}, np.copy, "too few rows"),
        ({}, np.zeros_like, "too few rows"),
        ({}, lambda z: z * np.nan, "not finite"),
        ({}, lambda z: np.random.default_rng(0).standard_normal(z.shape) / 100, "no gap"),
    ],
)
def test_what_cannot_be_known_has_a_status_and_no_number(layer, fault, status, seed):
    found = recover_linear(fault(plant(seed, **layer).vectors))
    assert (found.status, found.hidden_size, found.norm, found.subspace) == (status, None, None, None)


def test_no_size_of_table_gives_a_wrong_width():
    random = np.random.default_rng(0)
    widths = []
    for seed in range(150):
        rows, tokens = random.integers(2, 90, 2)
        vectors = plant(seed, rows=rows, tokens=tokens, norm=("rms", "layer")[seed % 2], affine=0.5).vectors
        widths.append(recover_linear(bfloat16(log_probabilities(vectors))).hidden_size)
    assert set(widths) == {None, WIDTH}


def test_loud_noise_must_be_declared():
    planted = plant(tokens=600)
    noisy = planted.vectors + np.random.default_rng(0).normal(0, 0.5, planted.vectors.shape)
    assert recover_linear(noisy).status == "no gap"
    assert recover_linear(noisy, noise=0.5).hidden_size == WIDTH


def test_states_rounded_after_layer_norm_do_not_add_a_dimension():
    planted = plant(norm="layer", affine=0.5)
    states = np.linalg.lstsq(planted.weight, planted.vectors.T, rcond=None)[0].T
    found = recover_linear(states.astype(np.float16) @ planted.weight.T)
    assert (found.hidden_size, found.norm) == (WIDTH, "layer")


def test_directions_that_fade_in_steps_all_count():
    random = np.random.default_rng(0)
    sizes = np.concatenate([np.geomspace(1, 0.3, 28), [0.05, 0.006, 0.004, 0.003]])
    vectors = random.standard_normal((400, WIDTH)) * sizes @ random.standard_normal((WIDTH, 400))
    found = recover_linear(vectors + random.normal(0, 0.006, vectors.shape))
    assert found.rank == WIDTH
    assert found.gap.ratio < found.spectrum[28] / found.spectrum[29] < 10


def test_a_few_columns_give_the_rest_of_the_layer():
    planted = plant(tokens=1000, rows=80, bias=1.0)
    vectors = log_probabilities(planted.vectors)
    coordinates = recover_linear(vectors[:, :80]).subspace.coordinates(vectors)
    (layer,) = extend_layer(coordinates, [vectors - vectors[:, :80].mean(1, keepdims=True)])
    assert align_affine(centred(layer, 0), planted.truth(slice(None))).relative < 1e-12


def test_distances_tell_another_layer():
    own, other = plant(0).vectors, plant(1).vectors
    subspace = recover_linear(own[:100]).subspace
    assert subspace.distances(own[100:]).max() < 1e-12
    assert subspace.distances(other).min() > 0.5


def test_each_alignment_forgives_only_its_own_maps():
    random = np.random.default_rng(0)
    truth, mixing = random.standard_normal((50, 6)), random.standard_normal((6, 6))
    rotated = 3 * truth @ np.linalg.qr(mixing)[0]
    assert align_affine(truth @ mixing, truth).relative < 1e-12
    assert align_orthogonal(truth @ mixing, truth).relative > 0.2
    assert align_orthogonal(rotated, truth).relative < 1e-12
    assert align_orthogonal(rotated, truth, scaled=False).relative == pytest.approx(2)
