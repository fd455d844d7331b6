import numpy as np
import torch

from workbench.coding import entropy
from workbench.weights.quantize.rate_control import fit
from workbench.weights.quantize.steps import Rounder


def test_steps_stay_together_when_a_poor_estimate_takes_many_rounds():
    weights = {str(number): torch.randn(32, 32) for number in range(12)}
    rounders = {name: Rounder.data_free(weight) for name, weight in weights.items()}

    def size(coded):  # each round closes only two fifths of the gap
        return int(0.4 * sum(map(len, coded.values())))

    def code(coarseness):
        return [rounders[name].encode(weights[name], c) for name, c in coarseness.items()]

    coded = fit(rounders, code, 2500, size)
    assert 0.998 * 2500 <= size(coded) <= 2500
    steps = [entropy.unpack(data, (32, 32)).step for data in coded.values()]
    assert np.ptp(np.log2(steps)) < 0.3  # two nudges


def test_a_biased_estimate_is_mended_on_the_way_so_little_is_coded_twice():
    weights = {str(number): torch.randn(64, 64 + number) for number in range(60)}
    rounders, coded_names = {name: Rounder.data_free(w) for name, w in weights.items()}, []

    def code(coarseness):
        coded_names.extend(coarseness)
        return [rounders[n].encode(weights[n], c) + bytes(30) for n, c in coarseness.items()]

    coded = fit(rounders, code, 180_000, lambda coded: sum(map(len, coded.values())))
    assert 0.998 * 180_000 <= sum(map(len, coded.values())) <= 180_000
    assert len(coded_names) < 1.15 * len(weights)
