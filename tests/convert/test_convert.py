import hashlib
import json
import shutil
import subprocess

import gguf
import numpy as np
import pytest
import torch
from builders import (
    FIXTURES,
    STEP35,
    TINY_LLAMA,
    edit_config,
    edit_tensors,
    llama_logits,
    llama_tokens,
    program,
)
from safetensors.torch import load_file, save_file

from workbench import InputError, WorkbenchWarning, convert, ggufio, models, step35, weights
from workbench.cli import main
from workbench.convert.calibrated import Encoder

GLM = FIXTURES / "glm-dsa"
EXPECTED, ARRAYS = json.loads((GLM / "expected.json").read_text()), np.load(GLM / "expected.npz")
SAMPLE = models.sample_model()


@pytest.fixture
def glm(tmp_path):
    return shutil.copytree(GLM, tmp_path / "glm")


def their_tensors(path):
    tensors = gguf.GGUFReader(path).tensors
    return {t.name: gguf.dequantize(t.data, t.tensor_type) for t in tensors}


def assert_matches_the_fixture(path):
    found = {
        name: {"shape": list(values.shape), "sha256_f32": hashlib.sha256(values).hexdigest()}
        for name, values in their_tensors(path).items()
    }
    assert found == EXPECTED["tensors"]


def drop(part):
    return lambda tensors: [tensors.pop(name) for name in list(tensors) if part in name]


def add_draft_layer(folder):
    def change(tensors):
        last = {k: v for k, v in tensors.items() if "layers.2." in k}
        tensors.update({k.replace("layers.2.", "layers.3."): v.clone() for k, v in last.items()})
        shapes = {"eh_proj": (64, 128), "enorm": (64,), "hnorm": (64,), "shared_head.norm": (64,)}
        tensors.update({f"model.layers.3.{k}.weight": torch.randn(s) for k, s in shapes.items()})

    edit_tensors(folder, change)
    edit_config(folder, num_nextn_predict_layers=1)


@pytest.mark.parametrize("kind", ["f32", "bf16"])
def test_glm_keys_and_tensors_match_the_fixture(kind, out):
    assert main(["gguf", "convert", str(GLM), str(out), "--type", kind]) == 0
    assert_matches_the_fixture(out)
    fields = gguf.GGUFReader(out).fields
    for key, expected in EXPECTED["metadata"].items():
        first, *inner = (kind.name for kind in fields[key].types)
        assert first + "".join(f"[{name}]" for name in inner) == expected["type"], key
        value = fields[key].contents()
        assert (
            len(value) == expected["length"]
            if "length" in expected
            else value == pytest.approx(expected["value"])
        )
    assert fields["tokenizer.ggml.token_type"].contents()[299:307] == [1, 3, 3, 3, 3, 3, 3, 5]


def test_experts_stack_across_shards_and_an_old_rope_spelling_is_read(glm, out):
    tensors = load_file(glm / "model.safetensors")
    shard_of = {name: f"s{n % 4}.safetensors" for n, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        save_file({k: v for k, v in tensors.items() if shard_of[k] == shard}, glm / shard)
    (glm / "model.safetensors").unlink()
    (glm / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    edit_config(glm, rope_parameters=None, rope_theta=5000)
    assert convert.to_gguf(glm, out).keys["glm-dsa.rope.freq_base"] == 5000
    assert_matches_the_fixture(out)


def test_q8_0_rounds_what_it_can_and_keeps_norms_and_routers(out):
    types = convert.to_gguf(GLM, out, "q8_0").tensor_table().set_index("name").type
    assert types[
        ["blk.1.ffn_up_exps.weight", "blk.1.ffn_gate_inp.weight", "output_norm.weight"]
    ].tolist() == ["Q8_0", "F32", "F32"]
    exact = ARRAYS["blk.0.attn_k_b.weight"]
    assert (
        np.abs(their_tensors(out)["blk.0.attn_k_b.weight"] - exact).max()
        < np.abs(exact).max() / 200
    )


def test_indexer_roles_are_inferred_or_declared_and_can_be_copied(glm, out):
    edit_tensors(glm, drop("layers.1.self_attn.indexer"))
    assert convert.indexer_table(glm).uses.tolist() == [0, 0, 2]
    with pytest.warns(WorkbenchWarning, match="--copy-indexers"):
        bare = convert.to_gguf(glm, out, copy_indexers=False)
    assert bare.keys["glm-dsa.attention.indexer.types"] == [True, False, True]
    edit_config(glm, index_topk_pattern="FSF")
    convert.to_gguf(glm, out, copy_indexers=True)
    tensors = their_tensors(out)
    copies = [name for name in tensors if name.startswith("blk.1.indexer")]
    assert len(copies) == 5
    assert all(np.array_equal(tensors[n], tensors[n.replace("blk.1", "blk.0")]) for n in copies)
    config = {"num_hidden_layers": 78, "index_topk_freq": 4, "index_skip_topk_offset": 3}
    assert (convert.indexer_table(config).role == "full").sum() == 21


def test_draft_layers_are_kept_dropped_or_found_missing(glm, out):
    def counts(**options):
        keys = convert.to_gguf(glm, out, **options).keys
        return keys["glm-dsa.block_count"], keys.get("glm-dsa.nextn_predict_layers")

    edit_config(glm, num_nextn_predict_layers=1)
    with pytest.warns(WorkbenchWarning, match="1 MTP layers, but its tensors 0"):
        assert counts() == (3, None)
    add_draft_layer(glm)
    assert counts(type="f32") == (4, 1)
    source = load_file(glm / "model.safetensors")["model.layers.3.eh_proj.weight"]
    assert np.array_equal(their_tensors(out)["blk.3.nextn.eh_proj.weight"], source)
    assert counts(mtp=False) == (3, None)
    assert_matches_the_fixture(out)


def replace_norm(value):
    return lambda tensors: tensors.update({"model.norm.weight": value})


@pytest.mark.parametrize(
    ("config", "change", "message"),
    [
        ({}, drop("layers.2.mlp.experts.3."), r"experts\.3\.gate_proj\.weight is missing"),
        ({}, drop("layers.1.self_attn.indexer.wk"), "layer 1 has 4 of the 5 indexer tensors"),
        ({}, drop("layers.0.self_attn.indexer"), "layer 0 is shared"),
        ({"indexer_types": ["full"] * 3}, drop("1.self_attn.indexer"), "layer 1 is declared full"),
        ({"indexer_types": ["full"]}, None, "for each of 3 layers"),
        ({}, drop("lm_head"), r"lm_head\.weight is missing"),
        ({}, lambda t: t.update(extra=torch.ones(1)), "tensor extra is not implemented"),
        ({}, replace_norm(torch.ones(64).to(torch.float8_e4m3fn)), "FP8"),
        ({}, replace_norm(torch.full((64,), torch.nan)), "64 NaN"),
        ({}, lambda t: t["lm_head.weight"].fill_(7e4), "too large for f16"),
        ({"quantization_config": {"quant_method": "fp8"}}, None, "FP8"),
        ({"rope_parameters": {"rope_type": "yarn", "rope_theta": 1}}, None, "'yarn'"),
        ({"v_head_dim": 48}, None, "but the config implies"),
        ({"model_type": "mamba"}, None, "'mamba' cannot be converted"),
    ],
)
def test_what_would_convert_wrongly_is_refused(glm, out, config, change, message):
    edit_config(glm, **config)
    edit_tensors(glm, change or len)
    with pytest.raises(InputError, match=message):
        convert.to_gguf(glm, out, "f16")
    assert list(out.parent.iterdir()) == [glm]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pre_tokenizer": {"type": "Whitespace"}}, "pre-tokenizer .*Whitespace"),
        ({"pre_tokenizer": None}, "pre-tokenizer null"),
        ({"normalizer": {"type": "Lowercase"}}, "normalizer Lowercase"),
    ],
)
def test_a_tokenizer_that_llama_cpp_would_run_otherwise_is_refused(folder, out, change, message):
    path = folder / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | change))
    with pytest.raises(InputError, match=message):
        convert.to_gguf(folder, out)


def test_the_row_transforms_follow_their_index_formulas():
    rows = torch.arange(48).reshape(16, 3)
    order = [8 * h + j % 2 * 4 + j // 2 for h in range(2) for j in range(8)]
    assert torch.equal(convert.rope_permutation(rows, 2), rows[order])
    assert convert.negative_exp(torch.tensor([0, 1.0]).bfloat16()).tolist() == pytest.approx(
        [-1, -np.e]
    )
    k_b, v_b = convert.split_kv_b(rows, 2, 3, 5)
    assert torch.equal(k_b[1], rows[8:11].T) and torch.equal(v_b[1], rows[11:])
    for call in (
        lambda: convert.rope_permutation(rows, 3),
        lambda: convert.split_kv_b(rows, 2, 4, 5),
    ):
        with pytest.raises(InputError):
            call()


@pytest.mark.filterwarnings("ignore:.*no tokenizer", "ignore:.*short longrope")
@pytest.mark.parametrize(
    "source",
    [TINY_LLAMA, *(STEP35 / n for n in ("hf-tiny", "q8-mixed.gguf", "bare-softmax-longrope.gguf"))],
    ids=lambda path: path.stem,
)
def test_a_step35_gguf_gives_the_same_logits_from_a_checkpoint_and_from_a_graph(source, out):
    graph, tokens = step35.load(source), torch.randint(80, (1, 30))
    live = convert.to_gguf(graph, out)
    if source != TINY_LLAMA:  # its checkpoint is written as `llama`
        assert ggufio.diff(convert.to_gguf(source, out.with_stem("streamed"), "f32"), live).empty
    torch.testing.assert_close(step35.load(out)(tokens), graph(tokens), atol=1e-5, rtol=0)


def test_a_tied_embedding_is_loaded_counted_and_written_once(out):
    checkpoint, file = models.open_checkpoint(TINY_LLAMA), convert.to_gguf(TINY_LLAMA, out)
    assert file.keys["general.architecture"] == "llama"
    assert len(file.tensor_table()) == len(checkpoint.tensors)
    assert step35.load_config(TINY_LLAMA).parameters == checkpoint.parameters
    assert sum(p.numel() for p in step35.load(TINY_LLAMA).parameters()) == checkpoint.parameters


def test_a_changed_model_converts_unless_its_change_is_an_edit(bundled, out):
    changed = step35.TopK(3).apply(
        weights.what_if(bundled, weights.Rounding(3), "layers.2").model.module
    )
    convert.to_gguf(changed, out)
    assert not models.evaluate(out, changed, windows=1, prompts=()).scores.kl.round(6).any()
    with pytest.raises(InputError, match="attn_gate_sigmoid-0 is not a weight"):
        convert.to_gguf(step35.ForceGate(0).apply(bundled), out)


@pytest.mark.peer
@pytest.mark.parametrize(
    ("kind", "tolerance"), [("f32", 1e-3), ("f16", 0.03), ("bf16", 0.15), ("q8_0", 0.6)]
)
def test_llama_cpp_gives_glms_logits(kind, tolerance, out):
    convert.to_gguf(GLM, out, kind)
    assert llama_tokens(out, str(ARRAYS["text"])) == ARRAYS["input_ids"].tolist()
    logits = llama_logits(out, str(ARRAYS["plain_text"])).numpy()
    assert np.abs(logits - ARRAYS["plain_last_logits"]).max() < tolerance


@pytest.mark.peer
def test_llama_cpp_runs_shared_and_draft_layers(glm, out):
    add_draft_layer(glm)
    edit_tensors(glm, drop("layers.1.self_attn.indexer"))
    convert.to_gguf(glm, out, "f32", copy_indexers=True)
    logits = llama_logits(out, str(ARRAYS["plain_text"])).numpy()
    assert np.abs(logits - ARRAYS["plain_last_logits"]).max() < 1e-3


def test_a_calibrated_glm_file_gets_the_score_that_evaluate_gives_it(out):
    calibration = weights.calibrate(GLM, "*", window=128, windows=2, sensitivity=True)
    file = Encoder(GLM, calibration=calibration).write(out, type="q4_0")
    expected = models.evaluate(out, GLM, window=128, windows=8, prompts=()).scores.kl
    assert file.scores.kl.tolist() == pytest.approx(expected.tolist(), rel=0.05)


@pytest.mark.peer
@pytest.mark.parametrize(
    "command", [["gguf", "convert"], ["compress", "--type", "q8_0"], ["compress", "--bits", "12"]]
)
def test_llama_cpp_loads_shared_layers_by_default(command, glm, out):
    edit_tensors(glm, drop("layers.1.self_attn.indexer"))
    edit_config(glm, indexer_types=["full", "shared", "full"])
    assert main([*command, str(glm), str(out)]) == 0
    text, model = str(ARRAYS["plain_text"]), models.load_model(out)
    assert model.config["indexer_types"] == ["full", "shared", "full"]
    assert llama_logits(out, text).argmax() == model.logits(model.tokenize(text))[-1].argmax()


@pytest.mark.parametrize(
    "source",
    [
        pytest.param(SAMPLE, marks=pytest.mark.peer, id="bundled"),
        pytest.param(TINY_LLAMA, marks=pytest.mark.peer, id="llama"),
        pytest.param("HuggingFaceTB/SmolLM2-135M", marks=pytest.mark.hub),
    ],
)
def test_llama_cpp_tokenizes_and_generates_as_we_do(source, out):
    convert.to_gguf(source, out, "f32")
    model, prompt = models.load_model(source), "The people of the United States"
    text = "".join(text.content[:9000] for text in step35.domain_texts()) + "x =  12  naïve 信号"
    assert llama_tokens(out, text) == model.tokenize(text).tolist()
    command = [
        program("llama-completion"),
        "-m",
        out,
        "-p",
        prompt,
        "-n",
        "48",
        "--temp",
        "0",
        "-c",
        "512",
    ]
    exact = ["-no-cnv", "-fa", "off", "-ctk", "f32", "-ctv", "f32"]
    theirs = subprocess.run([*command, *exact], capture_output=True, text=True, check=True).stdout
    assert theirs.strip() == (prompt + model.generate(prompt, 48)).strip()
