import numpy as np
import pandas as pd
import pytest
from builders import TINY_LLAMA

from workbench import InputError, convert, models, weights
from workbench.cli import main
from workbench.models.verdict import ratio, t_quantile, verdict


def tables(rng, times, windows=4, tokens=200):
    """KL with a heavy tail, hard and easy windows that both share, and noise of each one's own."""
    window = np.repeat(np.arange(windows), tokens)
    shared = rng.lognormal(0, 0.7, windows)[window] * rng.lognormal(-4, 1, len(window))
    own = (rng.lognormal(0, 0.1, windows)[window] * rng.exponential(size=len(window)) for _ in "ab")
    kls = (shared * next(own), times * shared * next(own))
    return {n: pd.DataFrame({"window": window, "kl": kl}) for n, kl in zip("ab", kls, strict=True)}


@pytest.mark.parametrize("freedom", [1, 2, 3, 4, 5, 7, 15, 100])
def test_the_interval_holds_95_percent_of_students_t(freedom):
    draws = np.random.default_rng(0).standard_t(freedom, 400_000)
    assert (np.abs(draws) < t_quantile(freedom)).mean() == pytest.approx(0.95, abs=0.001)


def test_equal_models_are_seldom_told_apart_and_one_twice_as_bad_nearly_always():
    rng = np.random.default_rng(0)
    equal = [verdict("t", tables(rng, 1)) for _ in range(300)]
    assert 0.9 < np.mean(["too close to call" in line for line in equal]) < 0.99
    assert np.mean(["a is better" in verdict("t", tables(rng, 2)) for _ in range(100)]) > 0.9


def test_a_ratio_of_perplexities_worked_by_hand():
    first = pd.DataFrame({"window": [0, 1, 2, 3], "loss": [2.0, 3.0, 4.0, 5.0]})
    second = first.assign(loss=first["loss"] + [0.1, 0.2, 0.2, 0.3])
    reach = 3.182 * np.std([0.1, 0.2, 0.2, 0.3], ddof=1) / 2
    assert ratio(first, second) == pytest.approx(np.exp([0.2, 0.2 - reach, 0.2 + reach]))
    assert verdict("prose", {"x": second, "y": first}) == (
        "On prose, y is better: x has 1.22 times its perplexity (40.45 against 33.12; "
        "95 % interval 1.07 to 1.39 times)."
    )


def test_ties_exact_copies_and_a_third_model():
    both = tables(np.random.default_rng(0), 4)
    exact = both["a"].assign(kl=0.0)
    assert "too close to call between a and c" in verdict("t", both | {"c": both["a"]})
    assert "c is the best: c predicts as the reference does" in verdict("t", both | {"c": exact})
    assert "too close to call" in verdict("t", {"a": exact, "b": exact.assign(kl=1e-8)})
    with pytest.raises(InputError, match="only some were scored against a reference"):
        verdict("t", {"a": exact, "b": exact.rename(columns={"kl": "loss"})})


def test_evaluate_versus_leads_with_it(tmp_path, capsys):
    fine, coarse = tmp_path / "fine.gguf", tmp_path / "coarse.wbk"
    convert.to_gguf(TINY_LLAMA, fine, "q8_0")
    weights.wbk.compress(TINY_LLAMA, coarse, bits=4, data_free=True)
    words = [coarse, "--versus", fine, "--reference", TINY_LLAMA, "--window", 64]
    assert main(["evaluate", *map(str, words)]) == 0
    lines = capsys.readouterr().out.splitlines()
    for line, text in zip(lines, models.default_texts(), strict=False):
        assert line.startswith(f"On {text.name}, fine.gguf is better: coarse.wbk has ")
