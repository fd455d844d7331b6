import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import plain_encoder
import pytest
import torch

from workbench import InputError, models, weights
from workbench.checkpoints.wbk_layout import Piece
from workbench.coding import entropy, trellis
from workbench.weights import EntropyCoded, Gptq, InputStats, Matrix, Rounding, wbk
from workbench.weights.quantize.rate_control import fit
from workbench.weights.quantize.steps import Rounder, common_part, feedback_for


def correlated(rows=256, columns=192):
    rotation = torch.linalg.qr(torch.randn(columns, columns)).Q
    mixing = rotation * torch.logspace(0, -1, columns)[:, None]
    inputs = InputStats.of(torch.randn(8000, columns) @ mixing)
    return Matrix(torch.randn(rows, columns), inputs=inputs)


def test_gptq_is_the_papers_algorithm():
    matrix, codec = correlated(8, 150), Gptq(3, "row")
    order = matrix.inputs.covariance.diagonal().argsort(descending=True)
    hessian = matrix.inputs.covariance[order][:, order]
    hessian += 0.01 * hessian.diagonal().mean() * torch.eye(150)
    upper = torch.linalg.cholesky(hessian.inverse(), upper=True)
    weight = matrix.weight[:, order].double()
    step = (weight.gather(1, weight.abs().argmax(1, True))[:, 0] / -4).bfloat16().double()
    for k in range(150):
        rounded = (weight[:, k] / step).round().clamp(-4, 3) * step
        weight[:, k:] -= torch.outer((weight[:, k] - rounded) / upper[k, k], upper[k, k:])
    trip = weights.round_trip(matrix, codec)
    torch.testing.assert_close(trip.decoded[:, order], weight.float())
    assert len(trip.data) == len(Rounding(3, "row").encode(matrix))


@pytest.mark.parametrize("bits", [2, 3, 5])
def test_entropy_coding_lies_between_the_bound_and_gptq(bits):
    matrix = correlated(512, 384)
    ours = weights.round_trip(matrix, EntropyCoded(bits)).row()
    bound = weights.rate_distortion(matrix)

    def least(rate):
        return np.interp(rate, bound.bits_per_weight, bound.output_error)

    assert 0.99 * bits < ours["bits_per_weight"] <= bits
    assert least(bits) < ours["output_error"] < least(bits - 0.35)
    assert (
        ours["output_error"] < weights.round_trip(matrix, Gptq(bits, "row")).row()["output_error"]
    )


def test_the_trellis_beats_any_rounding_of_single_weights():
    matrix = Matrix(torch.randn(512, 512), inputs=InputStats(torch.eye(512), 10**6))
    bound = weights.rate_distortion(matrix)
    np.testing.assert_allclose(bound.output_error, 2.0**-bound.bits_per_weight, rtol=1e-4)
    error = weights.round_trip(matrix, EntropyCoded(4, data_free=True)).row()["weight_error"]
    assert 2**-4 < error < 2 ** -(4 - 0.09)  # scalar rounding loses 0.254 bit


def test_ragged_scaled_and_singular_matrices_fit_their_bits():
    rng = random.Random(0)
    for _ in range(12):
        shape, scale = (rng.randint(40, 150), rng.randint(40, 70)), 10 ** rng.uniform(-6, 6)
        rows = torch.randn(8, shape[1]) / scale
        rows[:, 0], rows[:, 1] = 0, rows[:, 2]
        weight = torch.randn(shape) ** rng.choice([1, 3]) * scale
        weight[0] = 0
        matrix = Matrix(weight, inputs=InputStats.of(rows))
        ours, gptq = weights.sweep(matrix, [EntropyCoded(5), Gptq(5)]).to_dict("records")
        assert 4.9 < ours["bits_per_weight"] <= 5
        assert max(ours["output_error"], gptq["output_error"]) < 0.06


def test_a_huge_outlier_survives():
    weight = torch.randn(64, 64)
    weight[3, 5] = 1e7
    decoded = weights.round_trip(Matrix(weight), EntropyCoded(6, data_free=True)).decoded
    assert decoded[3, 5] == pytest.approx(1e7, rel=1e-3)
    assert (decoded - weight)[4:].abs().max() < 0.1


def test_sensitivities_predict_the_kl_of_small_noise(model):
    text, name = models.default_texts()[0], model.find("layers.2.mlp.down_proj").name
    stats = weights.calibrate(model, name, text=text, windows=8, sensitivity=True).inputs[name]
    noise = torch.randn(model.find(name).shape) * 0.1 * model.matrix(name).std()
    predicted = (stats.sensitivity * ((noise @ stats.covariance) * noise).sum(1)).sum() / 2
    noisy = model.with_matrices({name: model.matrix(name) + noise})
    measured = models.evaluate(noisy, model, text=text, windows=8, prompts=()).scores.kl[0]
    assert measured == pytest.approx(float(predicted), rel=0.3)


def test_an_interrupted_sweep_resumes_and_notices_changed_weights(tmp_path, monkeypatch):
    fail_at, encoded, encode = {"c"}, [], Rounding.encode

    def counting(codec, matrix):
        if matrix.name in fail_at:
            raise KeyboardInterrupt
        encoded.append(matrix.name)
        return encode(codec, matrix)

    monkeypatch.setattr(Rounding, "encode", counting)
    matrices = [Matrix(torch.randn(8, 32), name) for name in "abc"]
    with pytest.raises(KeyboardInterrupt):
        weights.sweep(matrices, Rounding(3), journal=tmp_path)
    fail_at.clear()
    matrices[0] = Matrix(torch.randn(8, 32), "a")
    with ThreadPoolExecutor(1) as pool:
        resumed = weights.sweep(matrices, Rounding(3), journal=tmp_path, executor=pool)
    assert encoded == ["a", "b", "a", "c"]
    pd.testing.assert_frame_equal(resumed, weights.sweep(matrices, Rounding(3)))


def test_calibrated_codecs_say_what_they_need():
    for codec in (Gptq(), EntropyCoded()):
        with pytest.raises(InputError, match="pass a calibration"):
            weights.round_trip(Matrix(torch.eye(8)), codec)
    with pytest.raises(InputError, match="matrix: 2 bytes is too small"):
        weights.round_trip(Matrix(torch.eye(2)), EntropyCoded(data_free=True))


@pytest.mark.parametrize("coarseness", [-6, -5, -4, -3, -2])
def test_the_fast_encoder_is_the_plain_one(coarseness, monkeypatch):
    matrix, search, fast_targets = correlated(200, 150), trellis.search, []
    stats, sensitivity = matrix.inputs, torch.rand(200) ** 4

    def recorded(targets, resting):
        fast_targets.append(targets.copy())
        return search(targets, resting)

    def replayed(targets, resting):
        # The fast encoder sums up to 150 float32 terms for a target, where the plain one has
        # float64. Two paths that tie within that could part, so both search the same targets.
        fast = fast_targets.pop(0)
        assert np.abs(targets - fast).max() <= 150 * 2.0**-24 * np.abs(fast).max()
        return search(fast, resting)

    monkeypatch.setattr(trellis, "search", recorded)
    rounder = Rounder.calibrated(matrix.weight, sensitivity, feedback_for(stats))
    fast = entropy.unpack(rounder.encode(matrix.weight, coarseness), matrix.shape)
    monkeypatch.setattr(trellis, "search", replayed)
    arguments = stats.covariance, sensitivity, stats.tokens, coarseness, wbk.Settings()
    slow = entropy.unpack(plain_encoder.encode(matrix.weight, *arguments), matrix.shape)
    assert np.array_equal(slow.levels, fast.levels) and np.abs(fast.levels).max() > 2
    torch.testing.assert_close(slow.values(), fast.values(), rtol=1e-5, atol=0)


@pytest.mark.parametrize("idea", ["feedback", "column_steps", "sensitivity", "trellis"])
def test_each_idea_lowers_the_cost_at_equal_bytes(idea):
    scales, sensitivity = torch.logspace(0, -1, 192), torch.logspace(0, -3, 256)
    covariance = correlated().inputs.covariance.float() * scales * scales[:, None]
    matrix = Matrix(torch.randn(256, 192), inputs=InputStats(covariance, 8000, sensitivity))

    def cost(**switch):
        codec = EntropyCoded(4, settings=wbk.Settings(**switch))
        error = weights.round_trip(matrix, codec).decoded - matrix.weight
        return float(sensitivity @ (error @ covariance * error).sum(1))

    assert cost(**{idea: False}) > 1.1 * cost()


def test_without_the_trellis_rounding_loses_the_quarter_bit_of_theory():
    matrix, settings = Matrix(torch.randn(512, 512)), wbk.Settings(trellis=False)
    trip = weights.round_trip(matrix, EntropyCoded(4, data_free=True, settings=settings))
    assert trip.row()["weight_error"] == pytest.approx(2 ** -(4 - 0.254), rel=0.05)
    assert "trellis False" in trip.codec.label


@pytest.mark.parametrize("data_free", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_outliers_and_tiny_rows_take_nothing_from_the_rest(seed, data_free):
    rng, matrix = random.Random(seed), correlated(160, 96)
    dead = torch.rand(160) < rng.uniform(0.55, 0.9)
    clean, spoilt = matrix.weight * ~dead[:, None], matrix.weight.clone()
    spoilt[dead] *= 10 ** rng.uniform(-15, -6)
    row = int(dead.int().argmin())
    spoilt[row, rng.randrange(96)] = 10 ** rng.uniform(2, 4)
    dead[row] = True  # only the rest is judged

    def error(weight):
        # Beside an ordinary matrix, in one budget, as in a file.
        pair = {"spoilt": weight, "other": matrix.weight}
        feedback = feedback_for(matrix.inputs)
        rounders = {
            name: Rounder.data_free(w) if data_free else Rounder.calibrated(w, None, feedback)
            for name, w in pair.items()
        }
        coded = fit(
            rounders,
            lambda wanted: [rounders[name].encode(pair[name], c) for name, c in wanted.items()],
            9000,
            lambda coded: sum(map(len, coded.values())),
        )
        missed = {
            name: entropy.unpack(coded[name], w.shape).values() - w for name, w in pair.items()
        }
        return torch.stack([missed["spoilt"][~dead].norm(), missed["other"].norm()])

    assert (error(spoilt) < 1.15 * error(clean)).all()


@pytest.mark.parametrize("shared", [0, 3])
def test_what_rows_share_is_stored_once_and_only_where_it_pays(shared):
    weight = torch.randn(2048, 96) + shared * torch.randn(2048, 4) @ torch.randn(4, 96) / 2
    found = common_part(weight)
    if not shared:
        assert found is None and common_part(0 * weight) is None
        return
    rank, *sides = found
    rest = Piece((b"", *sides), (rank,)).add_factors(weight.clone(), -1)
    assert rank == 4 and rest.std() == pytest.approx(1, rel=0.03)
    # Four components of variance 9·96/4 over the rest's 1 need ½·log2 of that for each row.
    assert 8 * sum(map(len, sides)) < 1.3 * (2048 + 96) * 4 * np.log2(9 * 96 / 4) / 2
