"""A quantized GGUF of a family with no reader of its own, run through its checkpoint."""

import subprocess

import gguf
import pytest
import torch
from builders import llama_logits, program
from family_builders import PROMPT, byte_level, miniature
from template_builders import laid_out, save_miniature, write_template

from workbench import InputError, Study, WorkbenchWarning, convert, explain, ggufio, models
from workbench.checkpoints.matching import match_rows
from workbench.core.memory import Allowance
from workbench.models.load import load_within
from workbench.models.paging import Paged
from workbench.models.read_back import read_back

TEXT = models.Text("words", (PROMPT + "\n") * 8)
UP, QUERY = "blk.1.ffn_up.weight", "blk.1.attn_q.weight"
HYBRID = {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"]}
HYBRID |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
pytestmark = pytest.mark.filterwarnings("ignore:.*not compared with them")


def rounded(values):
    """Round to 4 bits, as llama-quantize does."""
    if values.ndim == 1 or values.shape[-1] % 32 or min(values.shape) < 4:
        return values
    kind = gguf.GGMLQuantizationType.Q4_0
    return torch.from_numpy(gguf.dequantize(gguf.quantize(values.numpy(), kind), kind))


def rounded_file(architecture, module, path, keys=(), **changes):
    tensors = {
        n: rounded(t) for n, t in laid_out(architecture, dict(module.named_parameters())).items()
    }
    tensors |= {name: change(tensors) for name, change in changes.items()}
    return write_template(architecture, module, path, keys=keys, tensors=tensors)


def loaded(path, folder):
    return load_within([path, folder], None, torch.device("cpu"))[0]


def opened(path, folder):
    return read_back(models.open_checkpoint(path), models.open_checkpoint(folder), Allowance())


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("miniatures")
    return {
        a: (root / a, save_miniature(a, root / a)) for a in ("gptneox", "command-r", "deepseek2")
    }


@pytest.mark.parametrize("architecture", ["gptneox", "command-r", "deepseek2"])
def test_the_model_holds_the_files_values_and_is_paged(architecture, saved, tmp_path):
    folder, module = saved[architecture]
    file = models.open_checkpoint(path := rounded_file(architecture, module, tmp_path / "a.gguf"))
    parameters = dict(loaded(path, folder).module.named_parameters())
    assert all(isinstance(p, Paged) for p in parameters.values() if p.ndim > 1)
    held = laid_out(architecture, {name: p.clone() for name, p in parameters.items()})
    assert held.keys() == file.tensors.keys()
    assert all(torch.equal(values, file.tensor(name)) for name, values in held.items())


@pytest.mark.peer
@pytest.mark.parametrize("family", ["gptneox", "deepseek2", "qwen3_5_text"])
def test_a_file_of_llama_quantize_has_llama_cpps_logits(family, saved, tmp_path):
    whole, small, decoded = (tmp_path / f"{name}.gguf" for name in ("whole", "small", "decoded"))
    if family in saved:
        folder, module = saved[family]
        write_template(family, module, whole)
    else:
        module = miniature(folder := tmp_path / family, family, byte_level(), HYBRID)
        convert.to_gguf(folder, whole)
    # With quantized weights, llama.cpp would round the activations too.
    for step in ([whole, small, "Q4_0"], ["--allow-requantize", small, decoded, "F32"]):
        subprocess.run([program("llama-quantize"), *step, "1"], check=True, capture_output=True)
    tokens = (model := loaded(small, folder)).tokenize(PROMPT)
    assert isinstance(model.module.get_input_embeddings().weight, Paged)
    ours = model.logits(tokens)[-1]
    torch.testing.assert_close(ours, llama_logits(decoded, PROMPT), atol=0.01, rtol=0)
    assert (ours - module(tokens[None]).logits[0, -1]).abs().max() > 0.1


def test_evaluate_and_explain_score_what_we_wrote_with_its_own_bytes(saved, tmp_path):
    folder, module = saved["deepseek2"]
    template = write_template("deepseek2", module, tmp_path / "template.gguf")
    convert.to_gguf(folder, path := tmp_path / "a.gguf", "q8_0", template=template)
    with pytest.raises(InputError, match="cannot be run alone; give the checkpoint"):
        models.evaluate(path, text=TEXT)
    kl = models.evaluate(path, folder, text=TEXT, windows=1, prompts=[]).scores["kl"][0]
    report = explain.FileReport(Study(folder, tmp_path / "study", text=TEXT, windows=1), [path])
    assert 1e-5 < kl < 0.01 and report.scores().table["kl"][0] == pytest.approx(kl, rel=1e-3)
    stored = [tensor for tensor in gguf.GGUFReader(path).tensors if len(tensor.shape) > 1]
    nbytes = sum(tensor.n_bytes for tensor in stored)
    assert report.parts().table.set_index("part").loc["all", "bytes"] == nbytes
    bits = 8 * nbytes / sum(tensor.n_elements for tensor in stored)
    assert loaded(path, folder).bits_per_weight == pytest.approx(bits, rel=0.02)


@pytest.mark.parametrize(
    ("stored", "change"),
    [
        ("o_proj", lambda x: x.unflatten(1, (2, 2, -1)).transpose(1, 2).flatten(1)),
        ("o_proj", lambda x: torch.cat([x[:, :48], x[:, 48:].flip(1)], 1)),
        ("q_proj", lambda x: torch.cat([x[:48], x[48:].flip(0)])),
    ],
)
def test_an_order_that_leaves_most_values_in_place_is_followed(stored, change, saved, tmp_path):
    folder, module = saved["command-r"]
    name = {"o_proj": "blk.1.attn_output.weight", "q_proj": QUERY}[stored]
    path = rounded_file(
        "command-r", module, tmp_path / "a.gguf", **{name: lambda t: change(t[name])}
    )
    matrix = opened(path, folder).matrix(f"layers.1.self_attn.{stored}")
    assert torch.equal(change(matrix), models.open_checkpoint(path).tensor(name))


def test_rows_are_found_at_two_bits(saved, tmp_path):
    folder, module = saved["gptneox"]
    exact = models.open_checkpoint(write_template("gptneox", module, tmp_path / "a.gguf"))
    levels = {n: (exact.tensor(n) / 0.15).floor().clamp(-2, 1) for n in exact.matrices}
    tensors = {name: (level + 0.5) * 0.15 for name, level in levels.items()}
    coarse = write_template("gptneox", module, tmp_path / "b.gguf", tensors=tensors)
    original = models.open_checkpoint(folder)
    equal, near = (
        {
            n: [(r.matrix, r.rows.tolist()) for r in runs]
            for n, runs in match_rows(original, f, exact=f is exact)[0].items()
        }
        for f in (exact, models.open_checkpoint(coarse))
    )
    assert equal == near and len(equal) == 10


def test_a_tied_head_that_the_file_rounds_apart_is_its_own(saved, tmp_path):
    folder, module = saved["command-r"]
    embedding = module.get_input_embeddings().weight
    path = rounded_file(
        "command-r", module, tmp_path / "a.gguf", **{"output.weight": lambda t: embedding}
    )
    model = loaded(path, folder).module
    assert torch.equal(model.lm_head.weight.clone(), embedding)
    assert torch.equal(model.get_input_embeddings().weight.clone(), rounded(embedding))


def test_embeddings_that_only_pad_the_vocabulary_may_be_left_out(tmp_path):
    module = save_miniature("command-r", folder := tmp_path / "padded", vocab_size=1056)
    cut = {"token_embd.weight": lambda t: t["token_embd.weight"][:1024]}
    found = opened(rounded_file("command-r", module, tmp_path / "a.gguf", **cut), folder)
    whole = module.get_input_embeddings().weight
    assert torch.equal(
        found.matrix("embed_tokens"), torch.cat([rounded(whole[:1024]), whole[1024:]])
    )


@pytest.mark.parametrize(
    ("architecture", "name", "change", "message"),
    [
        ("gptneox", "output_norm.bias", lambda x: x * 1.01, "output_norm.bias of .* other values"),
        ("gptneox", "output_norm.bias", lambda x: None, "final_layer_norm.bias is not in"),
        ("gptneox", "output.weight", lambda x: None, "(embed_out|lm_head).weight is not in"),
        ("command-r", "output_norm.weight", lambda x: x * 1.01, "nothing in it matches output_n"),
        ("command-r", UP, lambda x: 0.15 * torch.randn_like(x), f"nothing in it matches {UP}"),
        ("command-r", UP, lambda x: 0.9 * x, f"nothing in it matches {UP}"),
        ("command-r", UP, lambda x: torch.cat([x[:90], -x[90:]]), f"nothing in it matches {UP}"),
        ("command-r", UP, lambda x: x[:64], "layers.1.mlp.up_proj.weight is not in"),
    ],
)
def test_a_file_of_another_model_is_refused(architecture, name, change, message, saved, tmp_path):
    folder, module = saved[architecture]
    path = rounded_file(
        architecture, module, tmp_path / "a.gguf", **{name: lambda t: change(t[name])}
    )
    with pytest.raises(InputError, match=message):
        opened(path, folder)


@pytest.mark.parametrize(
    ("architecture", "key", "value"),
    [
        ("gptneox", "use_parallel_residual", False),
        ("gptneox", "rope.dimension_count", 8),
        ("command-r", "rope.freq_base", 500.0),
        ("command-r", "rope.scaling.factor", 2.0),
        ("command-r", "attention.layer_norm_epsilon", 1e-6),
        ("deepseek2", "expert_used_count", 1),
    ],
)
def test_other_settings_are_refused(architecture, key, value, saved, tmp_path):
    folder, module = saved[architecture]
    with pytest.raises(InputError, match=f"its config gives {key} = "):
        opened(rounded_file(architecture, module, tmp_path / "a.gguf", {key: value}), folder)


def test_what_cannot_be_compared_is_named(saved, tmp_path):
    folder, module = saved["command-r"]
    path = rounded_file("command-r", module, tmp_path / "a.gguf", {"attention.clamp_kqv": 8.0})
    ggufio.set_key(path, "tokenizer.ggml.pre", "unheard-of")
    with pytest.warns(WorkbenchWarning, match="with them: attention.clamp_kqv, its tokenizer$"):
        assert len(loaded(path, folder).tokenizer) == 1024


def test_a_file_that_can_run_alone_keeps_its_own_settings(tmp_path):
    miniature(folder := tmp_path / "gemma", "gemma3_text", byte_level(), {"head_dim": 32})
    convert.to_gguf(folder, path := tmp_path / "a.gguf")
    assert not opened(path, folder).is_gguf
    ggufio.set_key(path, "gemma3.rope.freq_base_swa", 50.0)
    assert opened(path, folder).is_gguf
