import random
import zlib
from dataclasses import dataclass

import gguf
import numpy as np
import pandas as pd
import pytest
import torch

from workbench import InputError, WorkbenchWarning, weights
from workbench.weights import Corrected, Ggml, InputStats, LowRank, Matrix, Rounding


def decoded(codec, matrix):
    return codec.decode(codec.encode(matrix), matrix.shape)


def random_matrices(count, multiple=1):
    """Ragged shapes, wide scales, heavy tails and zero rows."""
    rng = random.Random(0)
    for _ in range(count):
        shape = rng.randint(1, 40), multiple * rng.randint(1, 70 // multiple)
        weight = torch.randn(shape) ** rng.choice([1, 3]) * 10 ** rng.uniform(-2, 2)
        weight[0] *= rng.random() < 0.7
        yield Matrix(weight, inputs=InputStats.of(torch.randn(rng.randint(1, 99), shape[1])))


@pytest.mark.parametrize("group", ["tensor", "row", 1, 7, 32])
@pytest.mark.parametrize("bits", range(2, 9))
def test_rounding_stays_within_a_step_and_counts_its_scales(bits, group):
    codec = Rounding(bits, group)
    for matrix in random_matrices(8):
        weight = matrix.weight.reshape(1, -1) if group == "tensor" else matrix.weight
        width = group if isinstance(group, int) else weight.shape[1]
        rebuilt = decoded(codec, matrix).reshape(weight.shape)
        parts = list(zip(weight.split(width, 1), rebuilt.split(width, 1), strict=True))
        for before, after in parts:
            peak = before.abs().amax(1, keepdim=True)
            assert ((before - after).abs() <= peak / 2 ** (bits - 1) + peak / 256).all()
            assert len(after[-1].unique()) <= 2**bits
        least = weight.numel() * bits / 8 + 2 * len(weight) * len(parts)
        assert least <= len(codec.encode(matrix)) < least + bits


@pytest.mark.parametrize("scale", [2.0**-60, 2.0**60])
def test_rounding_neither_overflows_nor_underflows(scale):
    weight = torch.randn(8, 64)
    assert torch.equal(
        decoded(Rounding(), Matrix(weight * scale)), decoded(Rounding(), Matrix(weight)) * scale
    )


def test_four_bit_rounding_is_q4_0_but_for_ties():
    matrix = Matrix(torch.randn(64, 256).bfloat16())
    ours, theirs = (weights.round_trip(matrix, codec) for codec in (Rounding(4, 32), Ggml("Q4_0")))
    assert len(ours.data) == len(theirs.data)
    assert (ours.decoded == theirs.decoded).double().mean() > 0.99
    assert ours.row()["weight_error"] == pytest.approx(theirs.row()["weight_error"], rel=1e-4)


@pytest.mark.parametrize(
    ("name", "bits", "bound"), [("Q4_0", 4.5, 0.13), ("Q8_0", 8.5, 0.005), ("MXFP4", 4.25, 0.25)]
)
def test_ggml_formats_have_their_known_size_and_bounded_error(name, bits, bound):
    for matrix in random_matrices(10, multiple=32):
        trip = weights.round_trip(matrix, Ggml(name))
        assert trip.row()["bits_per_weight"] == bits
        assert (
            trip.data
            == gguf.quantize(matrix.weight.numpy(), gguf.GGMLQuantizationType[name]).tobytes()
        )
        assert (trip.decoded - matrix.weight).abs().max() <= bound * matrix.weight.abs().max()


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize("bits", [2, 5, 8, 16, 32])
def test_low_rank_never_beats_the_floor_and_a_rank_sweep_equals_real_round_trips(bits, whiten):
    for matrix in random_matrices(8):
        ranks = sorted({1, min(matrix.shape) // 2 + 1, min(matrix.shape)})
        slow = weights.sweep(matrix, [LowRank(rank, bits, whiten=whiten) for rank in ranks])
        quick = weights.rank_sweep(matrix, ranks, bits=bits, whiten=whiten)
        pd.testing.assert_frame_equal(quick, slow, atol=2e-5, rtol=1e-4)
        assert (slow.weight_error >= slow.floor - 1e-6).all()
        if bits == 32:
            assert slow.weight_error.iloc[-1] < 1e-3
            assert whiten or np.allclose(slow.weight_error, slow.floor, atol=1e-5)


def test_a_correction_removes_the_best_low_rank_part_of_the_rounding_error():
    for matrix in random_matrices(15):
        base, codec = Rounding(3), Corrected(Rounding(3), LowRank(2, 32))
        missed = (matrix.weight - decoded(base, matrix)).double()
        left = (matrix.weight - decoded(codec, matrix)).norm()
        expected = torch.linalg.svdvals(missed)[2:].norm()
        assert abs(left - expected) <= 1e-5 * matrix.weight.norm()
        extra = 4 * min(2, *matrix.shape) * sum(matrix.shape)
        assert len(codec.encode(matrix)) == len(base.encode(matrix)) + extra


@pytest.mark.parametrize("rank", [384, 500])
def test_factors_that_save_nothing_report_their_bytes_and_warn(rank):
    matrix = Matrix(torch.randn(768, 768).bfloat16())
    with pytest.warns(WorkbenchWarning, match=f"saves nothing: {rank * 1536 * 2:,} bytes"):
        assert len(weights.round_trip(matrix, LowRank(rank)).data) == rank * 1536 * 2
    assert weights.round_trip(matrix, LowRank(383)).row()["compression"] > 1


def test_a_sweep_factors_once(monkeypatch):
    calls, eigh = [], torch.linalg.eigh
    monkeypatch.setattr(torch.linalg, "eigh", lambda gram: calls.append(1) or eigh(gram))
    matrix, ranks = Matrix(torch.randn(30, 20)), range(1, 9)
    weights.sweep(matrix, [LowRank(rank, bits) for rank in ranks for bits in (4, 8)])
    weights.rank_sweep(matrix)
    assert len(calls) == 1
    weights.sweep(matrix, [Corrected(Rounding(3), LowRank(rank)) for rank in ranks])
    assert len(calls) == 2


@dataclass
class Zipped(weights.Codec):
    level: int = 6

    def encode(self, matrix):
        return zlib.compress(matrix.weight.half().numpy().tobytes(), self.level)

    def decode(self, data, shape):
        return np.frombuffer(zlib.decompress(data), np.float16).reshape(shape)


def test_a_readers_codec_works_in_sweeps_and_under_a_correction():
    matrix = Matrix(torch.ones(16, 16))
    table = weights.sweep(matrix, [Zipped(9), Corrected(Zipped(9), LowRank(1))])
    size = len(zlib.compress(np.ones(256, "f2").tobytes(), 9))
    assert table.loc[0, ["method", "setting"]].tolist() == ["Zipped", "level 9"]
    assert table["bytes"].tolist() == [size, size + 64]
    assert table.weight_error.tolist() == [0, 0]


@pytest.mark.parametrize(
    ("method", "faulty", "message"),
    [
        ("encode", lambda matrix: matrix.weight, "must return bytes"),
        ("encode", lambda matrix: matrix.inputs.covariance, "pass a calibration"),
        ("decode", lambda data, shape: torch.ones(1, 3), r"gave shape \(1, 3\)"),
        ("decode", lambda data, shape: torch.ones(shape) / 0, "NaN or infinite"),
    ],
)
def test_a_faulty_codec_is_told_what_it_did(method, faulty, message):
    codec = Zipped()
    setattr(codec, method, faulty)
    with pytest.raises(InputError, match=message):
        weights.sweep(Matrix(torch.ones(2, 3)), codec)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Rounding(9), "2, 3, 4, 5, 6, 7, 8"),
        (lambda: Rounding(4, "column"), "row, tensor"),
        (lambda: LowRank(0), "at least 1"),
        (lambda: LowRank(2.5), "whole number"),
        (lambda: Ggml("Q4_K"), "Q4_0"),
        (lambda: Ggml(), "multiple of 32"),
        (lambda: Rounding, "instance of a Codec"),
        (lambda: LowRank(1, whiten=True), "pass a calibration"),
    ],
)
def test_impossible_settings_name_the_valid_ones(make, message):
    with pytest.raises(InputError, match=message):
        weights.sweep(Matrix(torch.ones(4, 33)), make())


@pytest.mark.parametrize(
    "codec", [Rounding(), Ggml(), LowRank(2), Corrected(Rounding(), LowRank(2))]
)
def test_cut_bytes_are_refused(codec):
    with pytest.raises(InputError, match="bytes, not"):
        codec.decode(codec.encode(Matrix(torch.randn(4, 32)))[:-1], (4, 32))


class InPlace(Zipped):
    """As GPTQ's own code does, it changes the weights and the covariance that it is given."""

    def encode(self, matrix):
        data = super().encode(matrix)
        matrix.weight.numpy()[:] *= 9
        matrix.inputs.covariance.numpy()[:] = 0
        return data


def test_a_codec_that_edits_in_place_spoils_nothing_and_counts_as_calibrated(model):
    calibration = weights.calibrate(model, "layers.1", windows=1)
    options = {"select": "layers.1", "calibration": calibration, "window": 64, "windows": 1}
    alone = weights.compare(model, weights.Gptq(4), **options)
    after = weights.compare(model, [InPlace(), weights.Gptq(4)], **options)
    assert after.kl[4:].tolist() == alone.kl.tolist() and after.weight_error[0] < 1e-3
    result = weights.what_if(model, InPlace(), "layers.1", calibration)
    assert result.calibrated == result.weights


BY_ROWS = [
    *(Rounding(3), Rounding(5, "row"), weights.Gptq(), weights.Nf4(), weights.Fp8()),
    *(weights.Nvfp4(), Ggml("Q5_1"), weights.SearchedGgml("Q8_0", "weights")),
    weights.Hadamard(weights.Awq(Rounding(), 0.5)),
]


@pytest.mark.parametrize("codec", BY_ROWS, ids=lambda codec: codec.label)
def test_a_codec_that_works_by_rows_states_its_size(codec):
    for matrix in random_matrices(3, multiple=32):
        assert codec.size_by_rows(matrix.shape) == len(codec.encode(matrix))


def test_no_size_is_stated_for_coupled_rows_or_a_readers_codec():
    class Mine(Rounding):
        pass

    coupled = [Rounding(4, "tensor"), weights.Fp8(group="tensor"), LowRank(2), weights.Pruned()]
    for codec in [*coupled, Zipped(), Mine(), weights.Awq(Mine()), weights.Hadamard(Mine())]:
        assert codec.size_by_rows((8, 32)) is None


def test_a_readers_codec_may_label_itself_by_attributes_or_properties():
    class Mine(weights.Nvfp4):
        method = property(lambda self: "mine")
        setting = "as it is"

    assert Mine().label == "mine, as it is"
