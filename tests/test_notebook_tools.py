import pytest
from builders import TINY_LLAMA

from workbench import InputError, models, notebook, tokenizer


@pytest.fixture
def shown(monkeypatch):
    monkeypatch.setattr(notebook, "display", (shown := []).append)
    return shown


def test_a_missing_part_is_named_and_a_wrong_name_is_an_error(shown, gpt2_folder, tmp_path):
    parts = ("graph", "attention gates", "experts", "clamps")
    assert all(notebook.has(models.sample_model(), part) for part in parts) and not shown
    assert [notebook.has(TINY_LLAMA, part) for part in parts] == [True, False, False, False]
    assert [line.text for line in shown] == [
        f"Skipped: {TINY_LLAMA} has no {p}." for p in (*parts[1:3], "clamps of Step35's kind")
    ]
    assert notebook.has(gpt2_folder, "attention") and not notebook.has(gpt2_folder, "experts")
    assert not notebook.has(gpt2_folder, "graph") and "not on the Step35 graph" in shown[-1].text
    with pytest.raises(InputError, match="no such file"):
        notebook.has(tmp_path / "misspelt", "experts")


def test_only_a_refusal_is_skipped_and_its_words_stay_text(shown):
    with notebook.skipping():
        tokenizer.Files({}, "<b>mine").load()
    assert (
        shown[0].text == "Skipped: <b>mine: has no tokenizer.json." and "<b>" not in shown[0].markup
    )
    with pytest.raises(ZeroDivisionError), notebook.skipping():
        print(1 / 0)
