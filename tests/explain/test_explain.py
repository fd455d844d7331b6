import json
import re
import shlex
import shutil
import subprocess

import family_builders
import gguf
import nbformat
import pytest
import torch
from bs4 import BeautifulSoup
from builders import TINY_LLAMA, edit_config, edit_tensors, program
from markdown_it import MarkdownIt
from miniatures import miniature
from nbclient import NotebookClient
from transformers import AutoModelForCausalLM

from workbench import InputError, Study, convert, explain, ggufio, models, weights
from workbench.cli import main

PROSE = models.Text("prose", models.default_texts()[0].content[:6000])
HOSTILE = "<b>$a$|_x.wbk"


def study_of(model, folder, **options):
    return Study(model, folder / "study", text=PROSE, window=64, tokens=2048, **options)


def page_text(path):
    return BeautifulSoup(path.read_text(), "html.parser").body.get_text()


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    convert.to_gguf(TINY_LLAMA, folder / "fine.gguf", "q8_0")
    weights.wbk.compress(TINY_LLAMA, folder / HOSTILE, bits=4, data_free=True)
    (folder / "words.txt").write_text(PROSE.content)
    return [folder / "fine.gguf", folder / HOSTILE]


@pytest.fixture(scope="module")
def report(files):
    return explain.FileReport(study_of(TINY_LLAMA, files[0].parent), files, context=1000)


@pytest.fixture(scope="module")
def written(files):
    words, out = files[0].parent / "words.txt", files[0].parent / "out"
    assert main(["explain", *map(str, [TINY_LLAMA, *files, "--out", out, "--text", words])]) == 0
    return out


def test_scores_and_verdict_are_those_of_evaluate(report, files):
    first, second = (models.evaluate(f, TINY_LLAMA, text=PROSE, window=64) for f in files)
    table = report.scores().table
    for column in ("kl", "kl_se", "kl_p99", "top1_agreement", "perplexity"):
        assert list(table[column]) == pytest.approx([e.scores[column][0] for e in (first, second)])
    said = repr(report.verdict()).splitlines()
    assert said[:1] == first.verdict(second) and "fine.gguf is better" in said[0]
    assert said[1].endswith(f"but it is larger than {HOSTILE}.")


def test_the_worst_token_is_what_transformers_finds(report, files, tmp_path):
    weights.wbk.restore(files[1], tmp_path / "restored")
    model = models.load_model(TINY_LLAMA)
    cut = models.scorer.Scorer.on(model, [PROSE], 64, 4).windows
    ids = torch.stack([window.tokens for window in cut])
    with torch.no_grad():
        p, q = (
            AutoModelForCausalLM.from_pretrained(f, dtype=torch.float32)(ids).logits.log_softmax(-1)
            for f in (TINY_LLAMA, tmp_path / "restored")
        )
    kl = (p.exp() * (p - q)).sum(-1)[:, :-1]
    row, at = divmod(int(kl.argmax()), kl.shape[1])
    worst = report.worst_tokens().table.query("file == @HOSTILE").iloc[0]
    tokens = ids[row, at + 1], p[row, at].argmax(), q[row, at].argmax()
    assert list(worst.iloc[2:5]) == [repr(model.tokenizer.decode(token)) for token in tokens]
    assert float(worst["KL"]) == pytest.approx(float(kl.max()), rel=0.01)
    assert worst["after"][:-1].endswith(repr(model.tokenizer.decode(ids[row, at]))[1:-1])


@pytest.mark.parametrize("family", ["llama", "mixtral", "granitemoe", "qwen3_moe", "gpt2"])
def test_harm_is_found_where_it_was_done_and_bytes_are_the_files(family, tmp_path):
    sizes = {"intermediate_size": 64, "moe_intermediate_size": 32, "norm_topk_prob": True}
    miniature(family, tmp_path / "model", **sizes)
    original = models.load_model(tmp_path / "model")
    name = original.select("1")[-1]
    harmed = original.with_matrices({name: original.matrix(name) * -3})
    convert.to_gguf(harmed.save(tmp_path / "harmed"), path := tmp_path / "a.gguf", "f32")
    table = explain.FileReport(study_of(tmp_path / "model", tmp_path), [path]).parts().table
    whole, role, layer = table[table["kl"] > 1e-6].to_dict("records")
    assert layer["part"] == "1" and role["part"].rpartition(".")[2] in name
    scorer = models.scorer.Scorer.on(original, [PROSE], 64, 8).against(original)
    assert [r["kl"] for r in (whole, role, layer)] == pytest.approx(
        [scorer.score(harmed)["kl"]] * 3, rel=1e-3
    )
    stored = sum(t.n_bytes for t in gguf.GGUFReader(path).tensors if len(t.shape) > 1)
    assert table.query("by == 'role'")["bytes"].sum() == whole["bytes"] == stored


def test_bytes_follow_each_tensors_type(tmp_path):
    study = study_of(TINY_LLAMA, tmp_path)
    recipe = weights.Recipe({"*": weights.Ggml("Q8_0"), "q_proj": weights.Ggml("Q4_0")})
    study.write(path := tmp_path / "a.gguf", recipe=recipe, score=False)
    found = explain.FileReport(study, [path]).parts().table.set_index("part")["bytes"]
    shown = ggufio.open_gguf(path).role_table().set_index("role")
    for ours, theirs in {"self_attn.q_proj": "attn_q", "self_attn.o_proj": "attn_output"}.items():
        tensors = [t for t in gguf.GGUFReader(path).tensors if f".{theirs}." in t.name]
        assert found[ours] == shown["bytes"][theirs] == sum(t.n_bytes for t in tensors)
        assert shown["type"][theirs] == tensors[0].tensor_type.name
    assert shown["bytes"].sum() == path.stat().st_size
    assert str(ggufio.open_gguf(path)).split("\n\n")[1].startswith("role ")


def test_a_head_that_only_the_file_stores_is_counted_and_measured(folder, tmp_path):
    edit_config(folder, tie_word_embeddings=False)
    edit_tensors(folder, lambda t: t.update({"lm_head.weight": 2 * t["model.embed_tokens.weight"]}))
    convert.to_gguf(folder, path := tmp_path / "a.gguf", "f32")
    table = explain.FileReport(study_of(TINY_LLAMA, tmp_path), [path]).parts().table
    row = table.set_index("part").loc["model.embed_tokens"]
    assert row["bytes"] == 2 * 4 * 1024 * models.load_model(folder).layout.width and row["kl"] > 0.1


def test_a_model_that_cannot_be_traced_gets_all_but_its_cache(tmp_path):
    miniature("diffllama", tmp_path / "model", head_dim=8)
    weights.wbk.compress(tmp_path / "model", tmp_path / "a.wbk", bits=8, data_free=True)
    report = explain.FileReport(study_of(tmp_path / "model", tmp_path), [tmp_path / "a.wbk"])
    empty = [name for name, _ in report.SECTIONS if getattr(report, name)().table.empty]
    assert empty == ["memory"] and "cannot be traced" in repr(report.memory())


def test_a_chat_model_is_asked_questions(tmp_path):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
    folder = shutil.copytree(TINY_LLAMA, tmp_path / "model")
    family_builders.edit_json(folder / "tokenizer_config.json", chat_template=template)
    convert.to_gguf(folder, path := tmp_path / "a.gguf", "f32")
    section = explain.FileReport(study_of(folder, tmp_path), [path]).answers()
    model = models.load_model(folder)
    for question, theirs, ours in section.table.to_numpy():
        assert theirs == ours == model.generate([{"role": "user", "content": question}], 32)
    assert section.table.columns[0] == "question" and len(section.table) > 1


def test_one_file_is_set_beside_the_original(report, files):
    said = repr(explain.FileReport(report.study, files[1:]).verdict())
    assert re.match(rf"On prose, {re.escape(HOSTILE)} has a KL of 0\.\d+ ± ", said)


def test_memory_is_the_weights_as_they_run_and_the_cache(report, files):
    config = json.loads((TINY_LLAMA / "config.json").read_text())
    values = 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"]
    fine, coarse = report.memory().table.to_dict("records")
    assert fine["cache"] == 2 * values * 1000
    assert fine["weights"] == sum(t.n_bytes for t in gguf.GGUFReader(files[0]).tensors)
    assert coarse["weights"] == models.open_checkpoint(TINY_LLAMA).nbytes


@pytest.mark.peer
def test_the_cache_is_as_large_as_llama_cpps(report, files):
    command = [
        program("llama-completion"),
        "-m",
        files[0],
        "-c",
        "8192",
        "-n",
        "1",
        "-p",
        "a",
        "-v",
    ]
    log = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL).stderr
    theirs = float(re.search(r"llama_kv_cache: size = +([\d.]+) MiB", log)[1]) * 2**20
    ours = explain.FileReport(report.study, files[:1], 8192).memory().table["cache"][0]
    assert ours == pytest.approx(theirs, rel=0.005)


def test_the_model_card_is_a_markdown_table(report):
    markup = MarkdownIt().enable("table").render(repr(report.model_card()))
    head, *rows = (
        [cell.get_text() for cell in row.select("th, td")]
        for row in BeautifulSoup(markup, "html.parser").select("tr")
    )
    assert [row[0] for row in rows] == ["fine.gguf", HOSTILE]
    kl = float(rows[1][head.index("KL on prose")].split(" ± ")[0])
    assert kl == pytest.approx(report.scores().table["kl"][1], rel=0.05)


def test_the_page_stands_alone_and_names_no_path(written):
    page = BeautifulSoup(markup := (written / "explain.html").read_text(), "html.parser")
    assert page.select("p")[0].get_text().startswith("On words.txt, fine.gguf is better")
    assert HOSTILE in page.get_text() and not page.select("b, script[src], link[href], nav")
    assert len(images := page.select("img")) == 4
    assert all(image["src"].startswith("data:") and image["alt"] for image in images)
    assert str(written.parent) not in markup and str(TINY_LLAMA.parent) not in markup
    assert not re.search("SmolLM2|bundled", page.body.get_text())


def test_the_notebook_makes_the_page_again_and_its_suggestions_run(written):
    def texts(cells):
        return [out["data"]["text/plain"] for cell in cells for out in cell.get("outputs", ())]

    notebook = nbformat.read(written / "explain.ipynb", as_version=4)
    stored, last = texts(notebook.cells), notebook.cells[-1]
    last.source = re.sub("(?m)^# ", "", last.source.partition("\n")[2])
    NotebookClient(notebook).execute(cwd=written)
    assert list(filter(None, texts(notebook.cells[:-1]))) == stored and len(stored) == 8
    assert (written / "figure.svg").exists()


def test_a_second_run_replaces_nothing_and_runs_no_model(written, files, monkeypatch):
    before = (written / "explain.ipynb").read_bytes()
    monkeypatch.setattr(models.Model, "generate", None)
    monkeypatch.setattr(weights.lab.measure.Runner, "per_token", None)
    _, paths = explain.write(TINY_LLAMA, files, out=written, text=written.parent / "words.txt")
    assert [path.name for path in paths] == ["explain-2.html", "explain-2.ipynb"]
    assert (written / "explain.ipynb").read_bytes() == before
    assert page_text(paths[0]) == page_text(written / "explain.html")


def test_a_file_that_changed_under_its_name_is_scored_anew(report, files, tmp_path):
    def kl():
        return explain.FileReport(report.study, [tmp_path / "a.gguf"]).scores().table["kl"][0]

    shutil.copy(files[0], tmp_path / "a.gguf")
    before = kl()
    convert.to_gguf(TINY_LLAMA, tmp_path / "a.gguf", "f32")
    assert kl() < 1e-6 < before


@pytest.mark.parametrize(("family", "suffix"), [("llama", ".gguf"), ("phi3", ".wbk")])
def test_the_command_writes_the_file_that_was_scored(family, suffix, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    miniature(family, tmp_path / "model", hidden_size=128, intermediate_size=128, head_dim=32)
    (tmp_path / "words.txt").write_text(PROSE.content)
    first, (page, _) = explain.write("model", out="out", text="words.txt")
    command = shlex.split(re.search("workbench compress .*", page_text(page))[0])
    assert command[3].endswith(suffix) and main(command[1:]) == 0
    scores = models.evaluate(command[3], "model", text="words.txt").scores
    assert scores["kl"][0] == pytest.approx(first.table["kl"][0], rel=1e-3)
    assert (tmp_path / command[3]).stat().st_size == first.table["bytes"][0]


def test_the_kl_to_expect_holds_within_the_predictors_factor_of_two(tmp_path):
    table = explain.ModelReport(study := study_of(TINY_LLAMA, tmp_path)).sizes().table
    assert table["kl"].is_monotonic_decreasing and table["kl"].max() > 100 * table["kl"].min()
    for row in table.iloc[[0, len(table) // 2, -1]].itertuples():
        study.write(path := tmp_path / "a.gguf", size=round(1e6 * row.mb), score=False)
        found = models.evaluate(path, TINY_LLAMA, text=PROSE, window=64, prompts=()).scores
        assert row.kl / 2 < found["kl"][0] < row.kl * 2


def test_a_planted_outlier_channel_is_found_and_named(folder, tmp_path):
    def plant(tensors):  # two large channels that cancel, until their weights are rounded
        gate, up, down = (
            tensors[f"model.layers.1.mlp.{x}_proj.weight"] for x in ("gate", "up", "down")
        )
        up[7] *= 200
        gate[-1], up[-1], down[:, -1] = gate[7], up[7] / 2, -2 * down[:, 7]

    edit_tensors(folder, plant)
    section = explain.ModelReport(study_of(folder, tmp_path)).fragile_parts()
    assert section.table["matrix"][0] == "model.layers.1.mlp.down_proj.weight"
    assert re.search(r"its inputs magnify .* \(channel 7 is", repr(section).splitlines()[0])


def test_bytes_by_role_add_up_to_the_checkpoint(report):
    table = explain.ModelReport(report.study).bytes_by_role().table
    assert table["bytes"].sum() == models.open_checkpoint(TINY_LLAMA).nbytes
    assert table["bytes"][:-1].is_monotonic_decreasing and 0 < table["share"].iloc[-1] < 0.01


def test_wrong_files_are_refused_before_any_work(files, gpt2_folder, tmp_path):
    for given, message in {"none.gguf": "no such file", TINY_LLAMA: "not a .gguf or .wbk"}.items():
        with pytest.raises(InputError, match=message):
            explain.write(TINY_LLAMA, [files[0], given], out=tmp_path / "out")
        assert not (tmp_path / "out").exists()
    with pytest.raises(InputError, match="have different tokenizers"):
        explain.write(models.sample_model(), files, out=tmp_path / "out")
    with pytest.raises(InputError, match="needs at least"):
        explain.write(TINY_LLAMA, files, out=tmp_path / "small", memory="100MB")
    with pytest.raises(InputError, match=r"fine\.gguf, as float32: needs at least"):
        explain.write(files[0], files, out=tmp_path / "whole", memory="100MB")
    report = explain.FileReport(study_of(gpt2_folder, tmp_path), files[:1])
    assert repr(report.parts()) == (
        "fine.gguf is left out: its matrices are not laid out as the original's."
    )
