import numpy as np
import pytest
import torch

from holdback.auditing.geometry import kaczmarz
from holdback.auditing.geometry import kaczmarz as matmul
from holdback.auditing.geometry.alignment import align_orthogonal
from holdback.auditing.geometry.arrays import Samples
from holdback.auditing.geometry.direct import design_matrix, form_of, solve_direct
from holdback.auditing.geometry.ellipsoid import SolverOptions, fit_ellipsoid
from holdback.auditing.geometry.equations import first_guess, whiten
from holdback.auditing.geometry.kaczmarz import evaluate, weighted_outer
from holdback.auditing.geometry.linear import recover_linear, undo_soft_cap
from holdback.core.errors import InputError
from tests.geometry.outputs import RECOVERABLE, WIDTH, bfloat16, log_probabilities, plant

ENOUGH = 1800
DIRECT, ITERATIVE = SolverOptions(), SolverOptions(largest_direct_rank=0, tolerance=1e-5)
BOTH = pytest.mark.parametrize("method", [DIRECT, ITERATIVE], ids=["direct", "iterative"])


def recover(planted, vectors, method, linear=None, logits=False):
    """The fit's record, and the layer's true error."""
    linear = linear or recover_linear(vectors, noise=0.2)
    fit = fit_ellipsoid(Samples.of(linear.subspace.coordinates(vectors[linear.rows])), method)
    if fit.axes is None:
        return fit.rotation, None
    truth = planted.truth(linear.columns, logits)
    return fit.rotation, align_orthogonal(linear.subspace.basis @ fit.axes, truth).relative


def on_an_ellipsoid(count=ENOUGH, seed=0):
    """Points crowded on a cap of it, as a trained model's are, and its axes."""
    random = np.random.default_rng(seed)
    states = random.standard_normal((count, WIDTH)) * np.geomspace(1, 0.2, WIDTH) + 0.5
    axes = random.standard_normal((WIDTH, WIDTH)) + 8 * np.eye(WIDTH)
    return states / np.linalg.norm(states, axis=1, keepdims=True) @ axes.T + 3, axes


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("case", RECOVERABLE)
def test_the_layer_up_to_a_rotation(case, seed):
    layer, fault, tolerance = RECOVERABLE[case]
    planted = plant(seed, **layer)
    rotation, error = recover(planted, fault(planted.vectors), DIRECT)
    assert rotation.status == "found"
    assert error < tolerance


@pytest.mark.parametrize("case", RECOVERABLE)
def test_the_iterative_solver_on_the_same_inputs(case):
    layer, fault, tolerance = RECOVERABLE[case]
    planted = plant(rows=ENOUGH, **layer)
    rotation, error = recover(planted, fault(planted.vectors), ITERATIVE)
    assert rotation.status == "found"
    assert error < max(tolerance, 5e-5)


def test_both_solvers_give_the_true_axes_and_their_scale():
    points, axes = on_an_ellipsoid()
    direct, iterative = (fit_ellipsoid(Samples.of(points), method) for method in (DIRECT, ITERATIVE))
    assert direct.rotation.passes == 0 < iterative.rotation.passes
    assert align_orthogonal(direct.axes, axes, scaled=False).relative < 1e-10
    assert align_orthogonal(iterative.axes, direct.axes, scaled=False).relative < 1e-4
    assert direct.rotation.axis_ratio == pytest.approx(np.linalg.cond(axes))


def test_the_first_guess_is_exact_for_a_form_along_the_principal_axes():
    random = np.random.default_rng(0)
    sizes = random.standard_normal((20, 1, 6)) * np.geomspace(1, 0.03, 6)
    # Every pattern of signs makes the sample's principal axes exactly those of the sphere's own frame.
    states = (sizes * (np.indices([2] * 6).reshape(6, -1).T * 2 - 1)).reshape(-1, 6)
    points = states / np.linalg.norm(states, axis=1, keepdims=True) @ np.linalg.qr(random.standard_normal((6, 6)))[0]
    frame = whiten(points, torch.device("cpu"))
    rows, targets = frame.equations(points, torch.float32)
    assert torch.allclose(evaluate(first_guess(frame, points), rows), targets, atol=1e-3)


@BOTH
@pytest.mark.parametrize("deviation", [1e-3, 1e-2, 1e-1])
def test_the_estimated_error_is_near_the_true_one(method, deviation):
    planted = plant(rows=ENOUGH)
    noisy = planted.vectors + np.random.default_rng(0).normal(0, deviation, planted.vectors.shape)
    rotation, error = recover(planted, noisy, method)
    assert rotation.estimated_error / 3 < error < 1.5 * rotation.estimated_error
    assert rotation.passes < 30


@BOTH
@pytest.mark.parametrize(
    ("layer", "fault", "status"),
    [
        ({"rows": 500}, np.copy, "too few samples"),
        ({"rows": 400}, np.copy, "too few samples"),
        ({"rows": 100}, np.copy, "too few samples"),
        ({"rows": 400}, lambda z: np.tile(z, (2, 1)), "too few samples"),
        ({"rows": 400}, lambda z: np.tile(z, (5, 1)) + np.random.default_rng(0).normal(0, 1e-3, (2000, 1)), None),
        ({"rows": 400}, lambda z: np.tile(z, (5, 1)) + np.random.default_rng(0).normal(0, 1e-3, (2000, 160)), None),
        ({"rows": 400}, lambda z: np.tile(z, (5, 1)) + np.random.default_rng(0).normal(0, 3e-2, (2000, 160)), None),
        ({"rows": ENOUGH, "norm": None}, np.copy, "no ellipsoid"),
        ({"rows": ENOUGH}, lambda z: z * np.random.default_rng(0).lognormal(0, 0.04, (len(z), 1)), "too noisy"),
    ],
)
def test_what_cannot_be_fitted_has_a_status_and_no_layer(layer, fault, status, method):
    planted = plant(**layer)
    rotation, error = recover(planted, fault(planted.vectors), method)
    assert rotation.status == (status or "too few samples")
    assert error is rotation.estimated_error is None


def test_the_direct_solver_sees_that_two_quadrics_fit():
    halves = np.random.default_rng(0).standard_normal((ENOUGH, 2, WIDTH // 2))
    states = halves / np.linalg.norm(halves, axis=2, keepdims=True) * [[1], [3]]
    assert fit_ellipsoid(Samples.of(states.reshape(ENOUGH, WIDTH)), DIRECT).axes is None


@BOTH
def test_no_samples_and_samples_that_are_not_finite(method):
    points, axes = on_an_ellipsoid()
    points[::50, 3], points[7] = np.nan, np.inf
    assert align_orthogonal(fit_ellipsoid(Samples.of(points), method).axes, axes).relative < 1e-4
    for samples in (Samples(), Samples.of(points * np.nan), Samples.of(np.ones_like(points))):
        assert fit_ellipsoid(samples, method).rotation.status == "too few samples"


@pytest.mark.parametrize("logits", [True, False])
@pytest.mark.parametrize("rounding", [np.copy, bfloat16])
def test_a_soft_cap_that_bites_is_undone(logits, rounding):
    planted = plant(spread=10, cap=30)
    vectors = rounding(planted.vectors) if logits else log_probabilities(rounding(planted.vectors))
    few = vectors[:160]
    linear = undo_soft_cap(few, recover_linear(few, logits=logits), logits=logits)
    assert (linear.hidden_size, linear.subspace.cap) == (WIDTH, pytest.approx(30, rel=0.01))
    fit = fit_ellipsoid(Samples.of(linear.subspace.coordinates(vectors)))
    error = align_orthogonal(linear.subspace.basis @ fit.axes, planted.truth(linear.columns, logits)).relative
    assert error < (1e-6 if rounding is np.copy else 1e-2)


def test_no_soft_cap_is_found_where_there_is_none():
    vectors = bfloat16(log_probabilities(plant(rows=100).vectors))
    assert undo_soft_cap(vectors, recover_linear(vectors)).subspace.cap is None


def test_equations_on_disk_give_the_same_answer(tmp_path):
    points, _ = on_an_ellipsoid()
    stored = Samples(tmp_path)
    for shard in np.array_split(points, 5):
        stored.append(shard)
    spilling = SolverOptions(largest_direct_rank=0, tolerance=1e-5, room=400_000)
    from_disk = fit_ellipsoid(Samples(tmp_path), spilling, state=tmp_path)
    assert np.array_equal(from_disk.axes, fit_ellipsoid(stored, ITERATIVE).axes)
    assert not list(tmp_path.rglob("block-*"))


def test_an_interrupted_solve_resumes_to_the_same_answer(tmp_path, monkeypatch):
    samples, run_pass, passes = Samples.of(on_an_ellipsoid()[0]), kaczmarz.Kaczmarz.run_pass, []
    whole = fit_ellipsoid(samples, ITERATIVE)

    def interrupted(solver):
        passes.append(solver.passes)
        if len(passes) == 5:
            raise KeyboardInterrupt
        run_pass(solver)

    monkeypatch.setattr(kaczmarz, "_SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(kaczmarz.Kaczmarz, "run_pass", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fit_ellipsoid(samples, ITERATIVE, state=tmp_path)
    resumed = fit_ellipsoid(samples, ITERATIVE, state=tmp_path)
    assert passes[:7] == [0, 1, 2, 3, 4, 4, 5]
    assert resumed.rotation == whole.rotation
    assert np.array_equal(resumed.axes, whole.axes)


def test_too_much_momentum_backs_off(monkeypatch):
    points, axes = on_an_ellipsoid()
    reckless = kaczmarz.Tuning(gain=200)
    monkeypatch.setattr(kaczmarz, "Tuning", lambda: reckless)
    assert align_orthogonal(fit_ellipsoid(Samples.of(points), ITERATIVE).axes, axes).relative < 1e-3
    assert reckless.gain < 20


def test_a_solve_that_runs_out_of_passes_says_so(monkeypatch):
    monkeypatch.setattr(kaczmarz, "MOST_PASSES", 2)
    fit = fit_ellipsoid(Samples.of(on_an_ellipsoid()[0]), ITERATIVE)
    assert (fit.rotation.status, fit.axes) == ("not converged", None)


def test_a_damaged_shard_is_named(tmp_path):
    Samples(tmp_path).append(np.ones((3, 2)))
    (shard,) = tmp_path.iterdir()
    shard.write_bytes(shard.read_bytes()[:-5])
    with pytest.raises(InputError, match=f"{shard.name} is damaged"):
        Samples(tmp_path)


@pytest.mark.parametrize("signs", [(-1, 1), (1, 2), (-2, -1)])
def test_the_products_are_those_of_the_design_matrix(signs):
    random = np.random.default_rng(0)
    rows, weights, unknowns = random.standard_normal((40, 9)), random.uniform(*signs, 40), random.standard_normal(45)
    half = weighted_outer(torch.tensor(rows).float(), torch.tensor(weights).float())
    assert np.allclose(half + half.T, form_of(design_matrix(rows).T @ weights, 9), atol=1e-4)
    form = torch.tensor(form_of(unknowns, 9)).float()
    found = evaluate(form.tril() - form.diag().diag() / 2, torch.tensor(rows).float())
    assert np.allclose(found, design_matrix(rows) @ unknowns, atol=1e-4)


def test_the_direct_solver_is_least_squares():
    random = np.random.default_rng(0)
    rows, targets = random.standard_normal((60, 5)), random.standard_normal(60)
    outer = np.einsum("ni,nj->nij", rows, rows).reshape(60, 25)
    expected = np.linalg.lstsq(outer, targets, rcond=None)[0].reshape(5, 5)
    assert np.allclose(solve_direct(rows, targets, zero_corner=False).form, expected)
    assert solve_direct(rows[:12], targets[:12], zero_corner=False).design_rank == 12


def test_the_bfloat16_products_are_near_the_exact_ones():
    generator = torch.Generator().manual_seed(0)
    rows, half = torch.randn(300, 321, generator=generator), torch.randn(321, 321, generator=generator).tril()
    weights, form = torch.randn(300, generator=generator), (half + half.T).double()
    exact = (rows.double() @ form * rows).sum(1)
    assert (matmul.evaluate_roughly(half.bfloat16(), rows.bfloat16()) - exact).norm() < 0.01 * exact.norm()
    step, exact = matmul.weighted_outer_roughly(rows.bfloat16(), weights), rows.T @ (rows * weights[:, None])
    assert (step + step.T - exact).norm() < 0.01 * exact.norm()
