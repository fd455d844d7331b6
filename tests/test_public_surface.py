"""Every call and command line that docs/api.md and docs/cli.md show is accepted."""

import pytest
from builders import ROOT
from surface import api_faults, cli_faults, commands_of

import workbench
from workbench import cli, link, plots, weights, widgets

API, CLI = ((ROOT / "docs" / name).read_text(encoding="utf-8") for name in ("api.md", "cli.md"))


def test_the_package_has_all_that_the_api_page_shows():
    assert api_faults(API) == []


def test_the_command_takes_all_that_its_page_shows():
    assert cli_faults(CLI, cli._parser()) == []


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (weights, "predict"),
        (weights.Recipe, "load"),
        (weights.Prediction, "by"),
        (weights.genesis, "Header"),
        (workbench.convert, "compress"),
        (workbench.tokenizer.levels, "front_code"),
        (link, "Bursts"),
        (link, "split"),
        (link.chirp28, "manifest"),
        (plots, "heatmap"),
        (widgets.RecipeExplorer, "give"),
        (workbench, "OfflineError"),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_a_removed_name_is_noticed(monkeypatch, owner, name):
    monkeypatch.delattr(owner, name)
    assert any(name in fault and "no such name" in fault for fault in api_faults(API))


@pytest.mark.parametrize(
    ("changed", "harmless"),
    [
        (lambda weight, rank=1, more=0, *, inputs=0, fast=0, other=0: 0, True),
        (lambda weight, rank=1, *, inputs=0: 0, False),
        (lambda weight, rank=1, *, inputs=0, **rest: 0, False),
        (lambda weight, more=0, rank=1, *, inputs=0, fast=0: 0, False),
        (lambda weight, *, rank=1, inputs=0, fast=0: 0, False),
        (lambda matrix, rank=1, *, inputs=0, fast=0: 0, False),
        (lambda weight, rank=1, *, inputs=0, fast=0, needed: 0, False),
    ],
)
def test_only_an_optional_addition_to_a_signature_is_harmless(monkeypatch, changed, harmless):
    monkeypatch.setattr(weights, "factorize", changed)
    assert (not api_faults(API)) == harmless


def test_a_keyword_that_is_promised_of_a_whole_section_is_checked(monkeypatch):
    monkeypatch.setattr(plots, "heatmap", lambda matrix: 0)
    assert api_faults(API) == ["plots: `ax=`: no such keyword"]


def test_a_section_may_show_the_methods_of_an_instance(monkeypatch):
    class Shop:
        def __init__(self, model): ...
        def measure(self, recipe, *, text=None): ...

    page = "## Shop\n| `Shop(model)` | A shop |\n| `shop.measure(recipe, text=)` | A table |\n"
    monkeypatch.setattr(workbench, "Shop", Shop, raising=False)
    assert api_faults(page) == []
    Shop.measure = lambda self, recipe: 0
    assert "'text'" in api_faults(page)[0]
    del Shop.measure
    assert "no such name" in api_faults(page)[0]


def test_a_removed_flag_choice_or_command_is_noticed():
    commands = commands_of(parser := cli._parser())
    del commands["evaluate"]._option_string_actions["--memory"]  # `compress` still has one
    commands_of(commands["packets"])["split"]._option_string_actions["--code"].choices = ["rs"]
    del commands_of(commands["gguf"])["remove"]
    causes = {fault.rpartition(": ")[2] for fault in cli_faults(CLI, parser)}
    assert causes == {"no flag --memory", "--code has no choice xor", "no command remove"}
