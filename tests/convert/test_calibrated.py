"""Calibrated GGUF files, against their budget, the original model and llama.cpp."""

import json
import re
import shlex
import shutil
import socket
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import gguf
import pytest
import torch
from builders import TINY_LLAMA, llama_logits, program
from family_builders import EXPERTS, GRANITE, PROMPT, byte_level, miniature

from workbench import convert, models, weights
from workbench.cli import main
from workbench.coding.ggml import FORMATS
from workbench.convert.calibrated import Encoder, compress
from workbench.core.errors import InputError, WorkbenchWarning
from workbench.models.scorer import Scorer
from workbench.models.windows import TokenWindow
from workbench.weights.lab import coded


def calibration_of(source, windows=2):
    return weights.calibrate(source, "*", window=128, windows=windows, sensitivity=True)


def types_in(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


def mean_kl(path, source, text=None):
    return models.evaluate(
        path, source, text=text, window=128, windows=16, prompts=()
    ).scores.kl.mean()


@pytest.fixture(scope="module")
def encoder():
    """A trained Llama with a tied embedding."""
    return Encoder(TINY_LLAMA, calibration=calibration_of(TINY_LLAMA, 8))


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A random GraniteMoE whose rows suit every type."""
    folder = tmp_path_factory.mktemp("wide")
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    experts = EXPERTS | {"num_local_experts": 6, "num_experts_per_tok": 2}
    miniature(folder, "granitemoe", byte_level(), sizes | experts | GRANITE)
    return Encoder(folder, calibration=calibration_of(folder))


def test_a_size_is_never_exceeded_and_nearly_met(encoder, tmp_path):
    sizes = [round(share * encoder.smallest) for share in (1, 1.07, 1.2, 1.5)]
    files = [encoder.write(tmp_path / "a.gguf", size=size, score=False) for size in sizes]
    assert all(0.99 * size <= file.nbytes <= size for file, size in zip(files, sizes, strict=True))
    assert files[-1].nbytes == (tmp_path / "a.gguf").stat().st_size
    assert types_in(files[-1].path) == dict(files[-1].tensors[["name", "type"]].to_numpy())
    assert 6.93 < encoder.write(tmp_path / "a.gguf", bits=7, score=False).bits_per_weight <= 7
    with pytest.warns(WorkbenchWarning, match="no better choice of types fits"):
        encoder.write(tmp_path / "a.gguf", bits=40, score=False)


def test_bad_requests_are_refused_before_calibration(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "workbench.weights.engine.Engine._plan", lambda *_: pytest.fail("it calibrated")
    )
    least = Encoder(folder).smallest
    for options, message in [
        ({"size": least - 1}, f"smallest GGUF takes {least:,} bytes"),
        ({"bits": float("nan")}, "bits must be above 0"),
        ({"type": "Q4_K_M"}, "Q4_K_M is a mix of types.* --like ORG/REPO:Q4_K_M"),
        ({"type": "iq2_m"}, "IQ2_M is a mix of types"),
        ({"type": "Q7"}, "type must be one of IQ2_XXS"),
        ({"bits": 5, "type": "Q4_0"}, "one of size, bits and type"),
        ({}, "one of size, bits and type"),
    ]:
        with pytest.raises(InputError, match=message):
            compress(folder, tmp_path / "a.gguf", **options)
    with pytest.raises(InputError, match=r"model\.safetensors"):
        compress(folder, folder / "model.safetensors", bits=6)
    assert not (tmp_path / "a.gguf").exists()


def test_a_calibration_without_sensitivities_is_refused(tmp_path):
    inputs = weights.calibrate(TINY_LLAMA, "*", window=32, windows=1)
    with pytest.raises(InputError, match="sensitivity=True"):
        compress(TINY_LLAMA, tmp_path / "a.gguf", bits=7, calibration=inputs)


def test_calibration_and_the_choice_of_types_each_lower_the_kl(model, tmp_path):
    fitted, unseen = (  # Python is all that this model knows
        models.Text("code", "\n".join(p.turns[0] for p in text.passages if "python" in p.kind))
        for text in (models.default_texts("calibration")[1], models.default_texts()[1])
    )
    reading = {"text": fitted, "blend": 0, "window": 128, "windows": 16, "sensitivity": True}
    encoder = Encoder(TINY_LLAMA, calibration=weights.calibrate(model, "*", **reading))
    plain = weights.what_if(model, weights.Ggml("Q5_0"), select="*").model
    fixed = encoder.write(tmp_path / "fixed.gguf", type="Q5_0", score=False)
    chosen = encoder.write(tmp_path / "chosen.gguf", size=fixed.nbytes, score=False)
    kl = [mean_kl(source, model, unseen) for source in (plain, fixed.path, chosen.path)]
    assert kl[2] < 0.85 * kl[1] and kl[1] < 0.6 * kl[0]
    assert 0.5 < chosen.predicted_kl / kl[2] < 2


def test_it_ends_with_the_size_the_types_the_files_own_kl_and_the_command(encoder, tmp_path):
    file = encoder.write(tmp_path / "a <b>.gguf", bits=6.5)
    measured = models.evaluate(file.path, TINY_LLAMA, window=128, windows=8, prompts=()).scores
    assert list(file.scores.kl) == pytest.approx(list(measured.kl), rel=1e-3)
    shown = [f"{file.nbytes:,} bytes", *types_in(file.path).values(), f"{measured.kl[1]:.2g}"[:-1]]
    assert all(part in repr(file) and part in file._repr_html_() for part in shown)
    assert str(file.path) in shlex.split(repr(file).splitlines()[-1])
    assert "<b>" not in file._repr_html_()


def test_a_type_that_does_not_fit_the_rows_is_replaced_aloud(encoder, tmp_path):
    with pytest.warns(WorkbenchWarning, match="Q5_K needs rows of a multiple of 256 .* get Q5_0"):
        file = encoder.write(tmp_path / "a.gguf", type="q5_k", score=False)
    assert types_in(file.path)["token_embd.weight"] == "Q5_0"


def test_an_executor_or_a_template_gives_the_same_tensors(encoder, tmp_path):
    convert.to_gguf(TINY_LLAMA, template := tmp_path / "template.gguf", "f32")
    first = encoder.write(tmp_path / "a.gguf", bits=7, score=False)
    options = {"bits": 7, "calibration": encoder.calibration, "score": False}
    with ThreadPoolExecutor(2) as executor:
        compress(TINY_LLAMA, tmp_path / "b.gguf", executor=executor, template=template, **options)
    ours, theirs = (gguf.GGUFReader(path).tensors for path in (first.path, tmp_path / "b.gguf"))
    assert [t.data.tobytes() for t in ours] == [t.data.tobytes() for t in theirs]


def test_an_idle_expert_is_named_and_still_coded(wide, tmp_path):
    inputs = dict(wide.calibration.inputs)
    idle = [name for name in inputs if name.endswith("expert_4")]
    inputs |= {name: weights.InputStats(torch.zeros(256, 256), 0) for name in idle}
    calibration = replace(wide.calibration, inputs=inputs)
    file = compress(wide.checkpoint, tmp_path / "a.gguf", type="Q4_K", calibration=calibration)
    assert len(idle) == 2 and set(file.idle) == set(idle) and idle[0] in repr(file)
    convert.to_gguf(wide.checkpoint, tmp_path / "exact.gguf", "f32")
    rounded, exact = (models.open_checkpoint(tmp_path / name) for name in ("a.gguf", "exact.gguf"))
    for name in exact.select("expert_4"):
        assert (rounded.matrix(name) - exact.matrix(name)).norm() < 0.15 * exact.matrix(name).norm()
    assert types_in(file.path)["blk.0.ffn_gate_inp.weight"] == "F32"


@pytest.mark.peer
@pytest.mark.parametrize("kind", FORMATS)
def test_llama_cpp_decodes_every_type_as_we_do(wide, kind, tmp_path):
    file, back = wide.write(tmp_path / "a.gguf", type=kind, score=False), tmp_path / "back.gguf"
    command = [program("llama-quantize"), "--allow-requantize", file.path, back, "F32"]
    subprocess.run(command, check=True, capture_output=True)
    ours, theirs = models.open_checkpoint(file.path), models.open_checkpoint(back)
    assert set(types_in(file.path).values()) == {kind, "F32"}
    assert set(types_in(back).values()) == {"F32"}
    assert all(torch.equal(ours.tensor(name), theirs.tensor(name)) for name in ours.tensors)
    # Its kernels read the blocks in their own way, and round the activations to 8 bits.
    assert torch.cosine_similarity(*(llama_logits(p, PROMPT) for p in (file.path, back)), 0) > 0.99


@pytest.mark.peer
def test_our_kl_of_a_file_is_llama_perplexitys(encoder, model, tmp_path):
    file = encoder.write(tmp_path / "a.gguf", size=encoder.smallest, score=False)
    convert.to_gguf(TINY_LLAMA, tmp_path / "exact.gguf", "f32")
    text = models.default_texts()[0].content[:6000]
    (tmp_path / "text").write_text(text, encoding="utf-8")
    command = [program("llama-perplexity"), "-f", "text", "-c", "256", "--chunks", "4", "-t", "1"]
    command += ["--no-escape", "--kl-divergence-base", "logits", "-m"]
    subprocess.run([*command, "exact.gguf"], cwd=tmp_path, check=True, capture_output=True)
    output = subprocess.check_output([*command, "a.gguf", "--kl-divergence"], cwd=tmp_path)
    # It may drop its last lines as it exits, so we read the running mean of the last chunk shown.
    chunks, _, _, theirs = re.findall(rb"(?m)^ +(\d)" + rb" +(\S+) \S+ +\S+" * 3, output)[-1]
    # llama.cpp scores only the second half of each window.
    windows = [
        TokenWindow(tokens, 129) for tokens in model.tokenize(text).split(256)[: int(chunks)]
    ]
    ours = Scorer(windows).against(model).score(models.load_model(file.path))["kl"]
    assert ours == pytest.approx(float(theirs), rel=0.05)


@pytest.mark.peer
def test_the_printed_command_runs_the_file(encoder, tmp_path):
    command = shlex.split(encoder.write(tmp_path / "a b.gguf", bits=7, score=False).command)
    assert shutil.which(command[0])
    assert len(subprocess.check_output(command, stdin=subprocess.DEVNULL).split()) > 3


@pytest.mark.hub
@pytest.mark.peer
def test_llama_server_answers_a_chat_and_stops_by_itself(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    file = compress(
        name, tmp_path / "a.gguf", bits=5.4, calibration=calibration_of(name), score=False
    )
    assert file.command.startswith("llama-cli")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [program("llama-server"), "-m", file.path, "--host", "127.0.0.1", "--port", str(port)]
    question = {"role": "user", "content": "What is the capital of France?"}
    body = json.dumps({"messages": [question], "temperature": 0, "max_tokens": 200}).encode()
    direct, log = urllib.request.build_opener(urllib.request.ProxyHandler({})), tmp_path / "log"
    with log.open("wb") as output, subprocess.Popen(command, stderr=output) as server:
        try:
            while b"is listening" not in log.read_bytes():
                assert server.poll() is None
                time.sleep(0.1)
            reply = direct.open(f"http://127.0.0.1:{port}/v1/chat/completions", body, timeout=300)
            (choice,) = json.load(reply)["choices"]
        finally:
            server.terminate()
    assert "Paris" in choice["message"]["content"] and choice["finish_reason"] == "stop"


def test_the_command_goes_on_after_a_stop_and_ends_with_the_line_that_runs_it(
    folder, tmp_path, monkeypatch, capsys
):
    (text := tmp_path / "code.txt").write_text(
        models.default_texts("calibration")[1].content[:3000]
    )
    calls, encode = [], coded._encode

    def command(name):
        return main(
            [
                "compress",
                str(folder),
                str(tmp_path / name),
                "--bits",
                "7",
                "--calibration",
                str(text),
            ]
        )

    def stopping(*arguments):
        calls.append(1)
        if len(calls) == 10:
            raise KeyboardInterrupt
        return encode(*arguments)

    monkeypatch.setattr(coded, "_encode", stopping)
    assert [command("a.gguf"), command("a.gguf")] == [130, 0]
    in_two_runs = len(calls)
    assert command("b.gguf") == 0 and len(calls) - in_two_runs == in_two_runs - 1
    assert (tmp_path / "a.gguf").read_bytes() == (tmp_path / "b.gguf").read_bytes()
    *_, score, last = capsys.readouterr().out.splitlines()
    assert score.startswith("KL on held-out lang") and last.startswith("Run it: llama-completion")
