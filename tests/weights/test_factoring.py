import numpy as np
import pytest
import torch

from workbench import InputError, weights
from workbench.weights import InputStats, LowRank, Matrix

SHAPES = [(40, 17), (17, 40), (24, 24), (1, 9), (9, 1), (300, 200)]


def with_spectrum(shape, values):
    u, v = (torch.linalg.qr(torch.randn(size, len(values)).double()).Q for size in shape)
    return ((u * values) @ v.T).float()


@pytest.mark.parametrize("shape", SHAPES)
def test_every_truncation_equals_numpys(shape):
    weight = torch.randn(shape)
    u, values, vh = np.linalg.svd(weight.double().numpy(), full_matrices=False)
    factors = weights.factorize(weight)
    np.testing.assert_allclose(factors.singular_values, values, rtol=1e-6)
    np.testing.assert_allclose(factors.left.norm(dim=1), np.sqrt(values), rtol=1e-4)
    for rank in {1, len(values) // 2 + 1, len(values)}:
        expected = (u[:, :rank] * values[:rank]) @ vh[:rank]
        np.testing.assert_allclose(factors.product(rank), expected, atol=2e-5)


def test_fast_factoring_copes_with_exact_zeros_and_repeated_values():
    weight = torch.diag(torch.cat([torch.ones(40), torch.zeros(360)]))
    torch.testing.assert_close(weights.factorize(weight, 40, fast=True).product(), weight)


def test_fast_factoring_finds_a_plateau_wider_than_its_blocks():
    values = torch.cat([torch.ones(64), torch.full((336,), 0.1)]).double()
    weight = with_spectrum((600, 400), values * torch.linspace(1, 0.9, 400))
    error = (weight - weights.factorize(weight, 64, fast=True).product()).norm()
    assert error < 1.005 * torch.linalg.svdvals(weight)[64:].norm()


def test_small_singular_values_survive_the_gram_matrix():
    values = torch.logspace(0, -5, 50).double()
    found = weights.spectrum(Matrix(with_spectrum((2100, 50), values))).values
    np.testing.assert_allclose(found, values, rtol=1e-2)


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("true_rank", [0, 1, 3])
def test_rank_deficient_matrices_give_finite_exact_factors(true_rank, fast):
    weight = torch.randn(500, true_rank) @ torch.randn(true_rank, 400)
    torch.testing.assert_close(
        weights.factorize(weight, 8, fast=fast).product(), weight, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("decay", [0.0, 0.25, 0.5, 1.0])
@pytest.mark.parametrize("shape", [(900, 400), (400, 900)])
def test_fast_factoring_is_within_half_a_percent_of_the_optimum(shape, decay):
    values = torch.arange(1, 401).double() ** -decay
    weight = with_spectrum(shape, values)
    rebuilt = weights.factorize(weight, 24, fast=True).product()
    assert (weight - rebuilt).double().norm() < 1.005 * values[24:].norm()
    assert torch.equal(rebuilt, weights.factorize(weight, 24, fast=True).product())


@pytest.mark.parametrize("shape", SHAPES[:3])
def test_whitening_reaches_the_least_output_error(shape):
    weight, rows = torch.randn(shape), torch.randn(500, shape[1]) * torch.logspace(-1, 1, shape[1])
    outputs = (rows @ weight.T).double()
    best = torch.linalg.svdvals(outputs)[5:].norm() / outputs.norm()
    matrix = Matrix(weight, inputs=InputStats.of(rows))
    whitened, plain = (weights.round_trip(matrix, LowRank(5, whiten=w)) for w in (True, False))
    direct = (outputs - rows @ whitened.decoded.T).norm() / outputs.norm()
    assert whitened.row()["output_error"] == pytest.approx(float(direct), rel=1e-4)
    assert float(direct) == pytest.approx(float(best), rel=1e-4)
    assert plain.row()["output_error"] > 1.1 * direct


@pytest.mark.parametrize("outputs", [32, 96])
def test_singular_statistics_give_the_same_finite_factors_at_every_scale(outputs):
    weight, rows = torch.randn(outputs, 64), torch.randn(8, 64)
    rows[:, 0], rows[:, 2] = 0, rows[:, 1]
    first, *others = (
        weights.factorize(weight, inputs=InputStats.of(rows * s)) for s in (1, 1e-6, 1e6)
    )
    torch.testing.assert_close(first.product(), weight, atol=1e-3, rtol=0)
    assert (rows @ (weight - first.product(8)).T).norm() < 0.01 * (rows @ weight.T).norm()
    for other in others:
        torch.testing.assert_close(other.left[:16], first.left[:16], atol=1e-3, rtol=0)
        torch.testing.assert_close(other.right[:16], first.right[:16], atol=1e-3, rtol=0)


def test_spectrum_of_a_case_worked_by_hand():
    found = weights.spectrum(Matrix([[0, 3, 0], [4, 0, 0]]))
    assert found.values.tolist() == [4, 3]
    assert found.floor == pytest.approx([1, 0.6, 0])
    assert (found.stable_rank, found.break_even_rank) == (25 / 16, 6 / 5)
    assert [found.rank_for(energy) for energy in (0.64, 0.65)] == [1, 2]


@pytest.mark.parametrize("shape", [(500, 500), (1200, 300), (300, 1200)])
def test_marchenko_pastur_predicts_real_noise(shape):
    found = weights.spectrum(Matrix(0.02 * torch.randn(shape)))
    assert np.abs(found.random().values - found.values).max() < 0.015 * found.values[0]


def test_spectrum_table_places_each_matrix(model):
    table = weights.spectrum_table(model).set_index(["layer", "role"])
    weight = model.matrix("layers.2.mlp.up_proj").double()
    expected = (weight.norm() / torch.linalg.matrix_norm(weight, 2)) ** 2
    assert table.stable_rank[2, "mlp.up_proj"] == pytest.approx(float(expected))
    assert len(table) == 28


def test_bad_matrices_are_refused():
    with pytest.raises(InputError, match="mine holds 1 NaN"):
        Matrix([[1.0, float("nan")]], "mine")
    with pytest.raises(InputError, match="need a matrix"):
        Matrix([1.0, 2.0])
    with pytest.raises(InputError, match="takes 3 inputs"):
        Matrix(torch.ones(2, 3), inputs=InputStats.of(torch.ones(5, 2)))
