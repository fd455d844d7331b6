"""Each method against its paper's definition, written out the slow way, or another library."""

import math
import random
from dataclasses import dataclass, field

import gguf
import numpy as np
import pytest
import torch

from workbench import InputError, weights
from workbench.weights import (
    Awq,
    Fp8,
    Gptq,
    Hadamard,
    InputStats,
    KeptOutliers,
    LowRank,
    Matrix,
    Nf4,
    Nvfp4,
    Pruned,
    Rounding,
)
from workbench.weights.codecs.hadamard import transform
from workbench.weights.codecs.packing import Unpacker

USING = ("weights", "variances", "covariance")
CODECS = [
    *(Nf4(), Nf4("tensor"), Fp8(), Fp8("E5M2", 7), Nvfp4()),
    *(Pruned(s, bits, using=using) for s, bits in ((0.7, 16), ("2:4", 5)) for using in USING),
    *(Hadamard(Gptq(4)), Awq(Rounding(4)), KeptOutliers(Nf4(), 0.02)),
    Awq(Hadamard(KeptOutliers(LowRank(70, 8, whiten=True))), 0.5),
]
each_codec = pytest.mark.parametrize("codec", CODECS, ids=lambda codec: codec.label)


def decoded(codec, matrix):
    return codec.decode(codec.encode(matrix), matrix.shape)


def errors(matrix, *codecs, kind="output_error"):
    return weights.sweep(matrix, codecs)[kind].tolist()


def random_matrices(count):
    """Ragged shapes, wide scales, heavy tails, zero rows, dead inputs and too few tokens."""
    rng = random.Random(0)
    for _ in range(count):
        shape = rng.randint(2, 20), rng.randint(2, 70)
        weight = torch.randn(shape) ** rng.choice([1, 3]) * 10 ** rng.uniform(-6, 6)
        rows = torch.randn(rng.randint(1, 99), shape[1])
        weight[0] *= rng.random() < 0.7
        rows[:, 0] *= rng.random() < 0.7
        yield Matrix(weight, inputs=InputStats.of(rows))


def uneven_inputs(width):
    """Correlated channels of very different sizes, as a language model has."""
    mixing = torch.eye(width) + torch.randn(width, width) / width**0.5
    return torch.randn(600, width) @ mixing * torch.randn(width).exp()


def nearest(values, levels):
    return levels[(values[..., None] - levels).abs().argmin(-1)]


@dataclass(frozen=True)
class Exact(weights.Codec):
    """It loses nothing, and notes what it was given."""

    seen: list = field(default_factory=list)

    def encode(self, matrix):
        self.seen.append(matrix)
        return matrix.weight.numpy().tobytes()

    def decode(self, data, shape):
        return np.frombuffer(data, np.float32).reshape(shape)


@each_codec
def test_any_matrix_comes_back_closer_than_zeros_and_cut_bytes_are_refused(codec):
    for matrix in random_matrices(8):
        data = codec.encode(matrix)
        assert data == codec.encode(matrix)
        fitted = matrix.output_error if codec.uses_inputs else matrix.weight_error
        assert fitted(matrix.weight - codec.decode(data, matrix.shape)) < 0.8
        for damaged in (data[:-1], data + b"\0", b""):
            with pytest.raises(InputError, match="bytes"):
                codec.decode(damaged, matrix.shape)


@each_codec
def test_zeros_stay_zeros_and_an_idle_expert_is_fitted_data_free(codec):
    for shape in [(1, 1), (3, 9)]:
        zeros = Matrix(torch.zeros(shape), inputs=InputStats.of(torch.randn(9, shape[1])))
        assert not decoded(codec, zeros).any()
    row = weights.sweep(Matrix(torch.randn(8, 40), inputs=InputStats.none(40)), codec).iloc[0]
    assert row.weight_error < 0.6 and bool(row.note) == codec.uses_inputs
    if codec.uses_inputs:
        with pytest.raises(InputError, match="pass a calibration"):
            codec.encode(Matrix(torch.randn(8, 40)))


@pytest.mark.parametrize(
    ("codec", "bits", "more_bytes"),
    [
        (Nf4(), 4.5, 0),
        (Nvfp4(), 4.5, 4),
        (Fp8(), 8, 4 * 50),
        (Fp8(group="tensor"), 8, 4),
        (Pruned("2:4"), 1 + 16 / 2, 0),
        (Pruned(0.75, 4, using="covariance"), 1 + 4 / 4 + 0.5, 0),
        (Hadamard(Rounding(4)), 4.5, 0),
        (Awq(Rounding(4)), 4.5, 2 * 256),
        (KeptOutliers(Rounding(4), 0.01), 4.5 + 0.32, 2 * 50),
    ],
)
def test_sizes_count_all_side_information(codec, bits, more_bytes):
    matrix = Matrix(torch.randn(50, 256), inputs=InputStats.of(torch.randn(9, 256)))
    assert len(codec.encode(matrix)) == round(50 * 256 * bits / 8) + more_bytes


def test_nf4_takes_the_nearest_of_the_levels_that_its_paper_lists():
    below = [-1, -0.6961928, -0.5250731, -0.3949175, -0.2844414, -0.1847734, -0.09105, 0]
    above = [0.0795803, 0.1609302, 0.2461123, 0.3379152, 0.4407098, 0.562617, 0.7229568, 1]
    for matrix in random_matrices(10):
        parts = zip(matrix.weight.split(64, 1), decoded(Nf4(), matrix).split(64, 1), strict=True)
        for before, after in parts:
            peak = before.abs().amax(1, keepdim=True).clamp_min(1e-30)
            expected = nearest(before / peak, torch.tensor(below + above))
            assert torch.allclose(after / peak, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "mantissa", "bias", "largest"), [("E4M3", 3, 7, 448), ("E5M2", 2, 15, 57344)]
)
def test_fp8_takes_the_nearest_number_of_its_definition(name, mantissa, bias, largest):
    fields = [divmod(code, 2**mantissa) for code in range(128)]
    sizes = torch.tensor(
        [(bool(e) + m / 2**mantissa) * 2.0 ** (max(e, 1) - bias) for e, m in fields]
    )
    sizes = sizes[sizes <= largest]
    for matrix in random_matrices(10):
        scale = matrix.weight.abs().amax(1, keepdim=True).clamp_min(1e-20) / largest
        expected = nearest(matrix.weight / scale, torch.cat([sizes, -sizes])) * scale
        assert torch.equal(decoded(Fp8(name), matrix), expected)


def test_nvfp4s_scales_and_codes_are_those_of_ggufs_type():
    weight = torch.randn(24, 128) * torch.rand(24, 1).add(0.1)
    data = Nvfp4().encode(Matrix(weight))
    fields = Unpacker(data)
    unit, scales = fields.raw(torch.float32), fields.raw(torch.uint8, 48, 4)
    codes = fields.bit_planes(4, 48, 4, 2, 8)
    blocks = torch.cat([scales, (codes[:, :, 0] + 16 * codes[:, :, 1]).flatten(1)], 1).numpy()
    theirs = torch.tensor(gguf.dequantize(blocks, gguf.GGMLQuantizationType.NVFP4)) * unit
    ours = Nvfp4().decode(data, (24, 128)).reshape(-1, 16)
    assert torch.allclose(ours, theirs.reshape(-1, 16), rtol=1e-6, atol=0)

    assert float(unit) == pytest.approx(float(weight.abs().max()) / (6 * 448))
    wanted = weight.reshape(-1, 16).abs().amax(1, keepdim=True) / 6 / unit
    every = torch.tensor(gguf.quants.NVFP4.ue4m3_to_fp32(np.arange(127))).float() * 2
    steps, levels = nearest(wanted, every) * unit, torch.tensor(gguf.quants.NVFP4.kvalues) / 2
    assert torch.equal(ours, nearest(weight.reshape(-1, 16) / steps, levels) * steps)


def test_nvfp4_rounds_ties_to_even():
    ties = Matrix(448 * torch.tensor([[6, 0.25, 0.75, 1.25, 1.75, -2.5, -3.5, 5]]))
    assert (decoded(Nvfp4(), ties) / 448).tolist() == [[6, 0, 1, 1, 2, -2, -4, 4]]


@pytest.mark.parametrize("width", [1, 2, 7, 64, 96, 97, 576])
def test_the_rotation_is_orthogonal_and_flat_at_any_width(width):
    rotation = transform(torch.eye(width))
    assert torch.allclose(rotation @ rotation.T, torch.eye(width), atol=1e-5)
    assert rotation.abs().max() <= math.sqrt(2 / width)
    if width.bit_count() == 1:
        signs = [[(-1.0) ** (i & j).bit_count() for j in range(width)] for i in range(width)]
        assert torch.allclose(rotation * width**0.5, torch.tensor(signs))


@pytest.mark.parametrize("wrap", [Hadamard, lambda base: Awq(base, 0.5)])
def test_the_base_sees_the_same_layer_in_other_coordinates(wrap):
    for matrix in random_matrices(8):
        rebuilt = decoded(wrap(base := Exact()), matrix)
        assert matrix.weight_error(matrix.weight - rebuilt) < 1e-6
        before, after = (
            m.weight.double() @ m.inputs.covariance @ m.weight.double().T
            for m in (matrix, *base.seen)
        )
        assert (before - after).norm() < 1e-4 * before.norm()


def test_rotating_turns_heavy_tails_and_constant_rows_into_gaussian_noise():
    gaussian = errors(Matrix(torch.randn(64, 576)), Rounding(4, "row"), kind="weight_error")[0]
    for weight in (torch.randn(64, 576) ** 3, torch.ones(64, 576) + torch.randn(64, 576) / 3):
        codecs = (Hadamard(Rounding(4, "row"), seed) for seed in (0, 1))
        first, second = errors(Matrix(weight), *codecs, kind="weight_error")
        assert first != second and max(first, second) < 1.15 * gaussian


def test_awq_finds_the_alpha_of_least_output_error_on_the_calibration_alone():
    weight, rows, base = torch.randn(32, 96), uneven_inputs(96), Rounding(3)
    trials = []
    for alpha in np.linspace(0, 1, 11):
        scales = rows.double().square().mean(0).sqrt() ** alpha
        scales = (scales / (scales.max() * scales.min()).sqrt()).bfloat16()
        trials.append(decoded(base, Matrix(weight * scales)) / scales)
    losses = [float(((trial - weight) @ rows.T).norm()) for trial in trials]
    matrix = Matrix(weight, inputs=InputStats.of(rows), held_out=InputStats.of(torch.eye(96)))
    assert torch.equal(decoded(Awq(base), matrix), trials[np.argmin(losses)])
    assert torch.equal(decoded(Awq(base, 1), matrix), trials[-1])
    assert min(losses) < 0.8 * losses[0]


def test_outliers_come_back_exactly_and_the_rest_as_if_they_were_not_there():
    for shape in [(40, 50), (2, 70_000)]:
        weight = (torch.randn(shape) ** 3).bfloat16().float()
        weight[:, -1] = 1024
        large = weight.abs() > 10
        rebuilt = decoded(KeptOutliers(Rounding(3), float(large.double().mean())), Matrix(weight))
        rest = decoded(Rounding(3), Matrix(weight * ~large))
        assert torch.equal(rebuilt, torch.where(large, weight, rest))


def test_magnitude_pruning_equals_torchs():
    from torch.nn.utils import prune

    for matrix in random_matrices(10):
        mask = prune.L1Unstructured(0.6).compute_mask(matrix.weight, torch.ones(matrix.shape))
        assert torch.equal(decoded(Pruned(0.6), matrix), (matrix.weight * mask).bfloat16().float())


@pytest.mark.parametrize(
    ("sparsity", "among", "count"), [(0.25, 40, 30), ("2:4", 4, 2), ("1:8", 8, 1)]
)
def test_wanda_keeps_the_largest_products_of_weight_and_input_norm(sparsity, among, count):
    weight, rows = torch.randn(16, 40), uneven_inputs(40)
    scores = (weight.abs() * rows.norm(dim=0)).reshape(-1, among)
    mask = (scores.argsort(descending=True).argsort() < count).reshape(16, 40)
    matrix = Matrix(weight, inputs=InputStats.of(rows))
    expected = (weight * mask).bfloat16().float()
    assert torch.equal(decoded(Pruned(sparsity, using="variances"), matrix), expected)
    rounded = decoded(Rounding(4), matrix) * mask
    assert torch.equal(decoded(Pruned(sparsity, 4, using="variances"), matrix), rounded)


@pytest.mark.parametrize("using", USING)
def test_a_pattern_holds_in_every_group_and_a_short_last_one(using):
    for matrix in random_matrices(10):
        for group in decoded(Pruned("2:4", using=using), matrix)[1:].split(4, 1):
            assert ((group != 0).sum(1) == min(2, group.shape[1])).all()


def optimal_brain_surgeon(weight, covariance, sparsity):
    """SparseGPT from its definition: a fresh inverse for the columns that are left, every time."""
    weight, width = weight.double(), len(covariance)
    damped = covariance + 0.01 * covariance.diagonal().mean() * torch.eye(width)
    inverses = [torch.linalg.inv(damped[k:, k:])[0] for k in range(width)]
    pivots = torch.stack([row[0] for row in inverses])
    for block in torch.arange(width).split(4 if sparsity == "2:4" else 128):
        harm = weight[:, block] ** 2 / pivots[block]
        limit = harm.median(1, keepdim=True).values if sparsity == "2:4" else harm.median()
        for k, keep in zip(block, (harm > limit).T, strict=True):
            error = weight[:, k] - weight[:, k].bfloat16() * keep
            weight[:, k:] -= error[:, None] * inverses[k] / pivots[k]
    return weight.float()


@pytest.mark.parametrize("sparsity", [0.5, "2:4"])
def test_sparsegpt_equals_its_definition_and_beats_the_other_two(sparsity):
    matrix = Matrix(torch.randn(12, 160), inputs=InputStats.of(uneven_inputs(160)))
    ours = decoded(Pruned(sparsity, using="covariance"), matrix)
    expected = optimal_brain_surgeon(matrix.weight, matrix.inputs.covariance, sparsity)
    assert torch.equal(ours != 0, expected.abs() > 1e-9)
    assert matrix.weight_error(ours - expected) < 1e-3  # a tie may round the other way
    for bits in (4, 16):
        plain, wanda, fed = errors(matrix, *(Pruned(sparsity, bits, using=u) for u in USING))
        assert fed < wanda < plain


def test_each_setting_has_its_own_label():
    others = [Hadamard(Gptq(4), 1), Awq(Rounding(4), 0.5), KeptOutliers(Nf4()), Fp8(group=7)]
    others += [Pruned("2:4", 5, group=8), Pruned(0.6), Pruned(0.7, 8)]
    assert len({codec.label for codec in CODECS + others}) == len(CODECS + others)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        *((lambda s=s: Pruned(s), "sparsity") for s in (1, 50, -0.1, "4:2", "0:4", "0.5", None)),
        (lambda: Pruned(bits=12), "bits"),
        (lambda: Pruned(using="feedback"), "weights, variances, covariance"),
        (lambda: Hadamard(Rounding), "an instance of a Codec"),
        (lambda: Hadamard(Rounding(), -1), "seed"),
        (lambda: Awq(Rounding(), math.nan), "alpha"),
        (lambda: KeptOutliers(Rounding(), 1), "share"),
        (lambda: Fp8("E3M4"), "E4M3, E5M2"),
        (lambda: Nf4(0), "group"),
    ],
)
def test_a_bad_setting_is_named(make, cause):
    with pytest.raises(InputError, match=cause):
        make()
