"""Our ggml encoders, against the decoder and the plain encoders of the `gguf` package."""

import itertools

import gguf
import numpy as np
import pytest
import torch

from workbench import weights
from workbench.coding.codebook_search import nearest_entries
from workbench.coding.ggml import FORMATS
from workbench.coding.ggml_blocks import blocks_of
from workbench.core.errors import InputError
from workbench.weights import Ggml, InputStats, Matrix
from workbench.weights.codecs.ggml import SearchedGgml
from workbench.weights.lab.allocate import cheapest

each_type = pytest.mark.parametrize("kind", FORMATS)


def awkward_rows():
    """70 rows, so that the last tile is partly filled: any size, one sign, spikes and zeros."""
    random = np.random.default_rng(0)
    rows = random.standard_t(4, (70, 512)) * np.geomspace(1e-9, 100, 70)[:, None]
    rows[40], rows[41], rows[42], rows[43] = 0, 0.25, np.abs(rows[41]) + 1, -np.abs(rows[42]) - 1
    rows[44, :300], rows[45, 7], rows[46, 9] = 0, 3e4, -3e4
    return rows.astype(np.float32)


def correlated(tokens, seed):
    """Inputs of unequal strength that share a few directions, as a model's do."""
    fixed, random = torch.Generator().manual_seed(0), torch.Generator().manual_seed(seed)
    mixing, strength = torch.randn(24, 256, generator=fixed), torch.randn(256, generator=fixed)
    shared = torch.randn(tokens, 24, generator=random) @ mixing
    return InputStats.of((shared + 2 * torch.randn(tokens, 256, generator=random)) * strength.exp())


def error(matrix, codec, column="output_error"):
    return weights.round_trip(matrix, codec).row()[column]


@each_type
def test_gguf_decodes_bit_for_bit_what_the_encoder_meant(kind):
    format, columns, random = FORMATS[kind], awkward_rows().T.copy(), np.random.default_rng(1)
    blocks, meant = blocks_of(format, columns), np.empty_like(columns)
    for group in random.permutation(np.arange(512).reshape(-1, format.group)):
        group = random.permutation(group)
        lower = np.tril(random.normal(0, 0.1, (len(group),) * 2)) + np.eye(len(group))
        meant[group] = blocks.round(group, columns[group], lower.astype(np.float32))
    assert np.isfinite(meant).all() and not meant[:, 40].any()
    assert np.array_equal(gguf.dequantize(blocks.pack(), format.kind), meant.T)


@each_type
def test_noise_is_coded_within_a_bit_of_shannons_bound(kind):
    trip = weights.round_trip(Matrix(0.02 * torch.randn(64, 512)), SearchedGgml(kind, "weights"))
    bits, row = FORMATS[kind].bits, trip.row()
    assert row["bits_per_weight"] == bits
    assert 1 < row["weight_error"] * 2**bits < (2.3 if kind in ("Q4_1", "Q5_1") else 2)


@pytest.mark.parametrize("kind", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"])
def test_the_search_beats_ggufs_plain_rounding(kind):
    matrix = Matrix(torch.randn(64, 256))
    ours, plain = (
        error(matrix, c, "weight_error") for c in (SearchedGgml(kind, "weights"), Ggml(kind))
    )
    assert ours < 0.96 * plain


@each_type
def test_each_use_of_the_inputs_helps_on_unseen_ones(kind):
    matrix = Matrix(torch.randn(48, 256), inputs=correlated(4000, 1), held_out=correlated(2000, 2))
    alone, weighted, fed = (
        error(matrix, SearchedGgml(kind, using)) for using in ("weights", "variances", "covariance")
    )
    assert weighted < 0.9 * alone and fed < 0.85 * weighted


@pytest.mark.parametrize("kind", ["Q3_K", "IQ3_XXS", "IQ2_XS"])
@pytest.mark.parametrize("tokens", [0, 1, 8])
def test_a_few_tokens_are_not_overfitted(tokens, kind):
    matrix = Matrix(
        torch.randn(48, 256), inputs=correlated(tokens, 1), held_out=correlated(2000, 2)
    )
    assert error(matrix, SearchedGgml(kind)) <= 1.02 * error(matrix, SearchedGgml(kind, "weights"))


@pytest.mark.parametrize("kind", ["IQ2_S", "IQ3_S"])
def test_an_entry_is_the_nearest_of_all_under_its_part_of_h(kind):
    book, random = FORMATS[kind].codebook, np.random.default_rng(0)
    wanted = random.normal(0, book.mean(), (len(book), 50)).astype(np.float32)
    lower = np.tril(random.normal(0, 1, (len(book),) * 2)) + 2 * np.eye(len(book))
    entries, levels = nearest_entries(wanted, lower.astype(np.float32), FORMATS[kind])
    every = wanted.T[:, :, None] - np.sign(wanted).T[:, :, None] * book
    costs = np.square(lower @ every).sum(1)
    assert np.square(lower @ (wanted - levels)).sum(0) == pytest.approx(costs.min(1), rel=1e-3)
    assert (entries[0] != np.square(every).sum(1).argmin(1)).mean() > 0.2  # so H mattered


@pytest.mark.parametrize(("codebook", "even"), [("IQ2_S", "Q2_K"), ("IQ3_S", "Q3_K")])
def test_a_codebook_beats_even_levels_of_no_fewer_bits(codebook, even):
    matrix = Matrix(torch.randn(48, 256), inputs=correlated(4000, 1), held_out=correlated(2000, 2))
    assert FORMATS[codebook].bits <= FORMATS[even].bits
    assert error(matrix, SearchedGgml(codebook)) < 0.97 * error(matrix, SearchedGgml(even))


def test_what_no_block_can_hold_is_refused_by_name():
    with pytest.raises(InputError, match=r"w: Q4_K needs rows .* 256 long, not 96"):
        SearchedGgml("Q4_K", "weights").encode(Matrix(torch.ones(2, 96), "w"))
    with pytest.raises(InputError, match="w: has weights too large"):
        SearchedGgml("Q4_0", "weights").encode(Matrix(torch.full((2, 32), -1e6), "w"))


@pytest.mark.parametrize("seed", range(8))
def test_the_knapsack_finds_what_trying_every_choice_finds(seed):
    random = np.random.default_rng(seed)
    options = {
        item: {bits: (int(size * bits), stake * 4.0**-bits) for bits in (2, 3, 5, 8)}
        for item, (size, stake) in enumerate(random.lognormal(12, 1, (5, 2)))
    }
    sums = np.array(
        [np.sum(c, 0) for c in itertools.product(*(o.values() for o in options.values()))]
    )
    budget = int(random.uniform(sums[:, 0].min(), sums[:, 0].max())) if seed else int(sums[0, 0])
    size, cost = np.sum([options[i][bits] for i, bits in cheapest(options, budget).items()], 0)
    assert size <= budget and cost == pytest.approx(sums[sums[:, 0] <= budget, 1].min())
