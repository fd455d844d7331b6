"""The `MODEL` line holds. Cells run in this process; benchmarks/notebooks.py has real models."""

import re

import matplotlib.pyplot as plt
import miniatures
import pytest
from builders import STEP35, TINY_LLAMA
from family_builders import MINIATURES, miniature

from workbench import ggufio, notebook, widgets
from workbench.reports import find_notebooks
from workbench.reports.running import point_at, read_notebook

pytestmark = pytest.mark.filterwarnings("ignore::workbench.core.errors.WorkbenchWarning")
GATES, EXPERTS, CLAMPS = "no attention gates", "no experts", "no clamps"
STUDY = {"study.json"}


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Gives a notebook's variables, and all that it said."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(notebook, "display", (said := []).append)
    monkeypatch.setattr(plt, "show", lambda: None)

    def run(number, model):
        (path,) = find_notebooks([number])
        point_at(book := read_notebook(path), model, path)
        variables = {"display": lambda *shown: [*map(repr, shown)]}
        for cell in book.cells:
            if cell.cell_type == "code":
                # Every model counts as large, as the reader's will.
                exec(cell.source.replace("20e6", "0"), variables)
                plt.close("all")
        return variables, [line.text for line in said]

    return run


@pytest.mark.parametrize(
    ("number", "family", "skipped", "made"),
    [
        (0, "granitemoe", set(), {"small.wbk", "rebuilt.gguf", "study.json"}),
        (3, "gpt2", {GATES}, set()),
        (3, "qwen3_next", set(), set()),
        (3, "gpt_oss", {GATES}, set()),
        (3, "mamba", {"no attention"}, set()),
        (3, "llama3", {GATES}, set()),
        (3, "granitemoe", {GATES}, set()),
        (4, "gpt2", {EXPERTS, CLAMPS}, set()),
        (4, "qwen3_moe", {CLAMPS}, set()),
        (4, "deepseek_v3", {CLAMPS}, set()),
        (4, "llama4_text", {CLAMPS, "no largest_norm"}, set()),
        (4, "llama3", {EXPERTS, CLAMPS}, set()),
        (4, "granitemoe", {CLAMPS}, set()),
        (6, "llama2", {"has no merges", "tokenizer.json"}, {"tokenizer.capsule"}),
        (6, "mixtral", set(), {"tokenizer.capsule"}),
        (8, "gpt2", set(), {"model.gguf", "toy.gguf", "mended-toy.gguf"}),
        (9, "gpt2", {EXPERTS}, STUDY),
        (9, "mamba", {EXPERTS, "no attention"}, STUDY),
        (9, "granitemoe", set(), STUDY),
        (10, "granitemoe", set(), {"fixed.gguf", "chosen.gguf", "my-model.gguf", "study.json"}),
        (12, "gpt2", set(), {"w8a8.json", *STUDY}),
        (12, "qwen3_next", set(), {"w8a8.json", *STUDY}),
        (12, "mamba", {"no cache"}, {"w8a8.json", *STUDY}),
    ],
    ids=lambda value: "" if isinstance(value, set) else None,
)
def test_it_reaches_its_end_and_skips_only_what_the_model_lacks(
    run, tmp_path, tmp_path_factory, number, family, skipped, made
):
    folder = tmp_path_factory.mktemp(family)
    if family in MINIATURES:
        model_type, _, write_tokenizer, config = MINIATURES[family]
        miniature(folder, model_type, write_tokenizer, config)
    else:
        miniatures.miniature(family, folder, max_position_embeddings=512)
    _, said = run(number, folder)
    reasons = [line for line in said if line.startswith("Skipped")]
    assert all(any(reason in line for line in reasons) for reason in skipped), reasons
    assert all(any(reason in line for reason in skipped) for line in reasons), reasons
    assert {path.name for path in tmp_path.rglob("*.*")} == made
    assert not re.search(r"\bnan\b|bundled", " ".join(said))


def test_notebook_08_goes_on_past_a_family_that_cannot_be_converted(run, tmp_path):
    miniatures.miniature("phi3", tmp_path / "phi")
    _, said = run(8, tmp_path / "phi")
    assert re.search("Skipped: .*phi3.*the bundled model stands in", " ".join(said))


def test_the_readers_draft_is_mended_with_its_own_id_and_copied_once(run, tmp_path):
    mine = tmp_path / "mine.gguf"
    draft = ggufio.set_key(STEP35 / "q8-mixed.gguf", "dflash.mask_token_id", 42, "u32", out=mine)
    assert "tokenizer.ggml.tokens" not in draft.keys
    before = mine.read_bytes()
    run(8, mine)
    (copy,) = set(tmp_path.rglob("*.gguf")) - {mine}
    assert ggufio.open_gguf(copy).keys["tokenizer.ggml.mask_token_id"] == 42
    assert mine.read_bytes() == before
    _, said = run(8, copy)
    assert "mended-mine.gguf does not have this fault, so here is a toy that does." in said
    assert not [*tmp_path.rglob("mended-mended*")]


@pytest.mark.parametrize("number", [0, 1, 6, 8])
def test_a_second_run_replaces_no_file_of_the_first(run, tmp_path, number):
    run(number, TINY_LLAMA)
    for path in (made := [each for each in tmp_path.rglob("*.*") if each.name != "study.json"]):
        path.write_text("mine")
    run(number, TINY_LLAMA)
    assert made and all(path.read_bytes() == b"mine" for path in made)


@pytest.mark.parametrize("number", [1, 2])
def test_any_model_gets_a_menu_of_its_matrices(run, monkeypatch, number):
    opened, explorer = [], widgets.MatrixExplorer
    monkeypatch.setattr(widgets, "MatrixExplorer", lambda *a, **k: opened.append(explorer(*a, **k)))
    run(number, TINY_LLAMA)
    roles = {name.split(".")[-2] for name, _ in opened[0].controls["matrix"].options}
    assert roles == {f"{role}_proj" for role in ("q", "k", "v", "o", "gate", "up", "down")}
