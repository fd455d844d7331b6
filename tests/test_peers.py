"""Real models and real llama.cpp. `make test-online` runs these."""

import filecmp
import re
import subprocess

import gguf
import pytest
import torch
from builders import llama_as_gguf, program

from workbench import convert, link, models, step35, weights
from workbench.weights import Ggml, Rounding, genesis, wbk


@pytest.mark.peer
@pytest.mark.parametrize("kind", ["Q4_0", "Q8_0"])
def test_ggml_bytes_equal_llama_quantizes(kind, tmp_path):
    source, out = llama_as_gguf(tmp_path / "f32.gguf"), tmp_path / "q.gguf"
    subprocess.run([program("llama-quantize"), "--pure", source, out, kind], check=True)
    theirs, quantized = (
        {t.name: t.data for t in gguf.GGUFReader(out).tensors},
        models.open_checkpoint(out),
    )
    for matrix in weights.load_matrices(source):
        trip = weights.round_trip(matrix, Ggml(kind))
        assert trip.data == theirs[matrix.name].tobytes()
        assert torch.equal(trip.decoded, quantized.matrix(matrix.name))


@pytest.mark.peer
def test_scores_equal_llama_perplexitys(model, tmp_path):
    from workbench.models import scorer

    text = models.default_texts()[0].content[:4000]
    (tmp_path / "text").write_text(text, encoding="utf-8")
    command = ["-m", llama_as_gguf(tmp_path / "a.gguf"), "-f", tmp_path / "text", "-c", "256"]
    run = subprocess.run(
        [program("llama-perplexity"), *command, "--chunks", "3", "--no-escape"],
        capture_output=True,
        text=True,
    )
    theirs = re.search(r"PPL = ([\d.]+) \+/- ([\d.]+)", run.stdout + run.stderr).groups()
    # llama.cpp scores only the second half of each window.
    cut = [scorer.TokenWindow(tokens, 129) for tokens in model.tokenize(text).split(256)[:3]]
    # It also takes each token for an independent draw.
    ours = scorer.summarize(scorer.Scorer(cut).per_token(model).assign(window=0))
    assert list(ours.values()) == pytest.approx(list(map(float, theirs)), rel=2e-3)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_a_real_model_scores_as_in_transformers_and_survives_genesis(name, tmp_path):
    from transformers import AutoModelForCausalLM

    model, prose = models.load_model(name), models.default_texts()[0]
    tokens = model.tokenize(prose.content)[None, :256]
    options = {"text": prose, "window": 256, "windows": 1, "prompts": ()}

    def perplexity(source):
        module = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        with torch.no_grad():
            return float(module(tokens, labels=tokens).loss.exp())

    rounded = models.evaluate(weights.what_if(model, Rounding(8)).model, model, **options).scores
    assert rounded.reference_perplexity[0] == pytest.approx(perplexity(name), rel=1e-4)
    assert 0 < rounded.kl[0] < 0.005
    calibration = weights.calibrate(model, "5.mlp", windows=2)
    genesis.compress(
        name, tmp_path / "a.genesis", rank=256, select="5.mlp", calibration=calibration
    )
    genesis.restore(tmp_path / "a.genesis", tmp_path / "restored", base=name)
    assert 1 < perplexity(tmp_path / "restored") / rounded.reference_perplexity[0] < 1.2


@pytest.mark.hub
@pytest.mark.peer
def test_smollm2_is_shrunk_sent_rebuilt_and_run_by_llama_cpp(tmp_path):
    name, prompt = "HuggingFaceTB/SmolLM2-135M", "The capital of France is"
    calibration = weights.calibrate(name, "*", windows=2, sensitivity=True)
    sent = wbk.compress(name, tmp_path / "a.wbk", size=70_000_000, calibration=calibration)
    assert 69_300_000 < sent.nbytes <= 70_000_000
    packets = link.transmit(link.split(sent.path.read_bytes()), link.Loss(0.1), link.Reorder())
    (tmp_path / "b.wbk").write_bytes(link.join(packets))
    assert filecmp.cmp(sent.path, tmp_path / "b.wbk", shallow=False)
    rebuilt = models.load_model(step35.load(tmp_path / "b.wbk"))
    assert models.evaluate(rebuilt, name, windows=1, prompts=()).scores.kl.max() < 0.1
    path = convert.to_gguf(rebuilt, tmp_path / "b.gguf", "f32").paths[0]
    options = ["-n", "12", "--temp", "0", "-no-cnv", "--no-display-prompt"]
    exact = ["-fa", "off", "-ctk", "f32", "-ctv", "f32"]
    command = [program("llama-completion"), "-m", path, "-p", prompt, *options, *exact]
    written = subprocess.check_output(command, text=True, stdin=subprocess.DEVNULL)
    assert written.strip() == rebuilt.generate(prompt, 12).strip()
