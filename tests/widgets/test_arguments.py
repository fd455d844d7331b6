"""Whatever a newcomer passes to a plot or an explorer, it works or raises InputError."""

import inspect
import shutil
import warnings

import numpy as np
import pytest
import torch
from builders import STEP35, TINY_LLAMA
from matplotlib.figure import Figure
from surface import gathered

from workbench import (
    InputError,
    convert,
    ggufio,
    inside,
    link,
    models,
    plots,
    results,
    step35,
    tokenizer,
    weights,
    widgets,
)

GGUF = STEP35 / "q8-mixed.gguf"
PLAIN = [None, "a word", 99, -1, 1.5, [], [1, 2], {}, {"a": 1}, GGUF, str(GGUF), Figure()]


@pytest.fixture(scope="module")
def things(model, bundled, tmp_path_factory):
    """One of each kind of result, by the name of a parameter that it suits where there is one."""
    calibration = weights.calibrate(model, "*", sensitivity=True, window=32, windows=2)
    matrix, text = weights.load_matrix(model, "layers.0.mlp.up_proj"), "We the people"
    routes, file = step35.read_routes(bundled, text), ggufio.open_gguf(GGUF)
    drift = step35.drift(step35.DropExpert(0, layer=7).apply(bundled), bundled, passage=text)
    wbk = weights.wbk.compress(TINY_LLAMA, tmp_path_factory.mktemp("a") / "a.wbk", data_free=True)
    sweep = weights.rank_sweep(matrix, [2, 4])
    return {
        "heads": step35.read_heads(bundled, text),
        "effect": step35.what_if(bundled, text, step35.TopK(1)),
        "routes": routes,
        "activations": (activations := inside.read_activations(model, passage=text)),
        "stream": activations.stream,
        "scores": weights.compare(model, weights.Rounding(4), window=16, windows=1),
        "drift": drift,
        "spectrum": weights.spectrum(matrix),
        "times": {"one": link.airtime(1000)},
        "weight": torch.nn.Linear(3, 2).weight,
        "matrix": matrix,
        "model": model,
        "graph": bundled,
        "checkpoint": models.open_checkpoint(TINY_LLAMA),
        "calibration": calibration,
        "encoder": convert.Encoder(TINY_LLAMA, calibration=calibration),
        "wbk encoder": weights.wbk.Encoder(TINY_LLAMA, data_free=True),
        "gguf": file,
        "wbk": wbk,
        "prediction": weights.predict(model, {"mlp": weights.Rounding(4)}, calibration),
        "dense drift": step35.drift(TINY_LLAMA, TINY_LLAMA, passage=text),
        "vector": np.ones(3),
        "sweep": sweep,
        "no rows": sweep[:0],
        "spectra": weights.spectrum_table(model, "layers.0"),
        "tensors": file.tensor_table(),
        "spans": file.byte_map(),
        "experts": routes.experts(),
        "layers": drift.layers.assign(bits_per_weight=4),
        "summary": results.load("granite-drift"),
        "files": results.load("gguf-smollm2-135m"),
        "predictions": results.load("recipes-pythia-160m"),
        "levels": tokenizer.level_table(TINY_LLAMA),
        "merges": tokenizer.merge_table(TINY_LLAMA),
        "indexers": convert.indexer_table({"num_hidden_layers": 4}),
        "recovery": link.recovery_table([link.split(bytes(600), parity=1)], [0.1], trials=2),
        "budget": weights.error_budget(wbk, TINY_LLAMA, window=16, windows=1),
    }


def attempt(function, arguments, faults):
    """Whether the call works. An error that is not an InputError joins `faults`."""
    try:
        with warnings.catch_warnings(action="ignore"):
            function(**arguments)
    except InputError:
        return False
    except Exception as error:
        given = {name: f"{value!r:.20}" for name, value in arguments.items()}
        faults.append(f"{given}: {error!r:.100}")
        return False
    return True


@pytest.mark.parametrize("name", gathered(plots))
def test_a_plot_draws_or_refuses(name, things):
    first, *rest = parameters = inspect.signature(plot := getattr(plots, name)).parameters
    usual = {"layer": 5, "head": 0, "value": "layer", "spectrum": things["spectrum"]}
    usual["matrix"] = "layers.0.mlp.up_proj"
    needed = {key: usual[key] for key in rest if parameters[key].default is inspect.Parameter.empty}

    def draw(**arguments):
        plot(**{"ax": Figure().subplots(), **needed, **arguments})

    faults = []
    good = [each for each in [*things.values(), *PLAIN] if attempt(draw, {first: each}, faults)]
    for key in rest:
        for each in [*PLAIN[1:], "method", "role", things["sweep"]]:
            attempt(draw, {first: good[0], key: each}, faults)
    assert not faults, "\n".join(faults)


def usual_arguments(name, things):
    first, *_ = inspect.signature(getattr(widgets, name)).parameters
    good = {
        "ActivationExplorer": things["activations"],
        "TokenExplorer": {"one": things["model"]},
        "BudgetExplorer": things["wbk encoder"],
        "CapsuleExplorer": TINY_LLAMA,
        "DriftExplorer": {"one": things["drift"]},
        "GgufExplorer": GGUF,
        "MatrixExplorer": things["matrix"],
        "PacketExplorer": None,
        "RecipeExplorer": things["model"],
        "TypeExplorer": things["encoder"],
    }.get(name, things["graph"])
    usual = {first: good}
    if name == "TokenExplorer":
        usual["reference"] = things["model"]
    if name == "RecipeExplorer":
        usual |= {"calibration": things["calibration"], "codecs": weights.Rounding(4)}
    return usual


@pytest.mark.parametrize("name", gathered(widgets))
def test_an_explorers_buttons_save_its_figure_and_its_numbers(name, things, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    explorer = getattr(widgets, name)(**usual_arguments(name, things))
    for row in explorer._exports.values():
        row.button.click()
        assert f"Saved {row.name.value}." in row.note.value
        explorer.save(copy := tmp_path / f"copy-{row.name.value}")
        assert (tmp_path / row.name.value).read_bytes() == copy.read_bytes()


@pytest.mark.parametrize("name", gathered(widgets))
def test_an_explorer_opens_or_refuses(name, things, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, *rest = inspect.signature(explorer := getattr(widgets, name)).parameters
    usual, faults = usual_arguments(name, things), []
    assert attempt(explorer, usual, faults)
    for each in [*things.values(), *PLAIN]:
        # A checkpoint is right for these two, but would be calibrated at length.
        if each is not things["checkpoint"] or name not in ("BudgetExplorer", "TypeExplorer"):
            attempt(explorer, usual | {first: each}, faults)
    for key in rest:
        for each in [*PLAIN[1:], things["model"], [weights.Rounding]]:
            if key == "path" and str(each) == str(GGUF):  # it would write among the fixtures
                each = shutil.copy(GGUF, tmp_path)
            attempt(explorer, usual | {key: each}, faults)
    assert not faults, "\n".join(faults)


def test_a_result_stands_for_its_table_and_a_refusal_names_what_is_needed(things):
    file = things["wbk"]
    assert np.ma.allequal(*(plots.bits_map(t).images[0].get_array() for t in (file, file.table())))
    with pytest.raises(InputError, match=r"heads must be the result of inside\.read_heads"):
        plots.gate_map(things["graph"])


def test_the_types_of_any_gguf_are_drawn(things):
    ax = plots.type_map(file := things["gguf"])
    named = {label.get_text().split(",")[0] for label in ax.images[0].colorbar.ax.get_yticklabels()}
    assert named == {tensor.type for tensor in file.tensors.values()} - {"F32"}
