import json
import shutil

import gguf
import numpy as np
import pytest
import torch
from builders import (
    STEP35,
    TINY_LLAMA,
    edit_config,
    edit_tensors,
    step35_variant,
    step35_with_tokenizer,
    write_gguf,
)
from safetensors.torch import load_file, save_file

from workbench import InputError, models, step35

TOKENS = torch.arange(12)[None]
LAYERS = range(48)
STEP_3_5_FLASH = {
    "model_type": "step3p5",
    "num_hidden_layers": 45,
    "num_nextn_predict_layers": 3,
    "hidden_size": 4096,
    "vocab_size": 128896,
    "layer_types": ["sliding_attention" if n % 4 else "full_attention" for n in LAYERS],
    "num_attention_heads": 64,
    "num_attention_groups": 8,
    "head_dim": 128,
    "attention_other_setting": {"num_attention_heads": 96},
    "sliding_window": 512,
    "max_position_embeddings": 262144,
    "rope_theta": [1e4 if n % 4 else 5e6 for n in LAYERS],
    "partial_rotary_factors": [1.0 if n % 4 else 0.5 for n in LAYERS],
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 2,
        "original_max_position_embeddings": 131072,
        "low_freq_factor": 1,
        "high_freq_factor": 32,
    },
    "intermediate_size": 11264,
    "moe_layers_enum": ",".join(map(str, range(3, 45))),
    "moe_num_experts": 288,
    "moe_top_k": 8,
    "moe_intermediate_size": 1280,
    "share_expert_dim": 1280,
    "swiglu_limits": [7 if n in (43, 44) else None for n in LAYERS],
}


@pytest.fixture
def hub(tmp_path):
    return shutil.copytree(STEP35 / "hf-tiny", tmp_path / "hub")


def test_the_real_model_is_counted_from_its_config_and_refused_with_its_size(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(STEP_3_5_FLASH))
    config = step35.load_config(tmp_path)
    assert (config.parameters, config.active_parameters) == (196_956_130_368, 11_987_323_968)
    assert [factor > 1 for factor in config.full_rope.factors].index(True) == 14
    with pytest.raises(InputError, match=r"196,956,130,368 parameters need 787\.8 GB as float32"):
        step35.load(tmp_path)


def test_one_layer_opens_when_the_other_shards_are_absent(hub):
    trace = step35.load(hub).trace(TOKENS, "attn_norm_in-2", "l_out-2")
    tensors = load_file(hub / "model.safetensors")
    shard_of = {name: f"model-{'.2.' in name}.safetensors" for name in tensors}
    save_file({k: v for k, v in tensors.items() if ".2." in k}, hub / "model-True.safetensors")
    (hub / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    (hub / "model.safetensors").unlink()
    with torch.no_grad():
        assert torch.equal(step35.load_layer(hub, 2)(trace["attn_norm_in-2"]), trace["l_out-2"])
    with pytest.raises(InputError, match=r"shard model-False\.safetensors is missing"):
        step35.load_layer(hub, 1)
    with pytest.raises(InputError, match="no layer 4; they are 0 to 3"):
        step35.load_layer(hub, 4)


def test_a_split_gguf_loads_from_any_part(flash, tmp_path):
    reader = gguf.GGUFReader(STEP35 / "flash-like.gguf")
    keys = {key: field.contents() for key, field in reader.fields.items() if key[:5] != "GGUF."}
    for number, part_keys in enumerate([keys, {"general.architecture": "step35"}]):
        path = write_gguf(
            tmp_path / f"a-0000{number + 1}-of-00002.gguf",
            part_keys | {"split.no": number, "split.count": 2},
            {tensor.name: tensor.data for tensor in reader.tensors[number::2]},
        )
    assert torch.equal(step35.load(path)(TOKENS), flash(TOKENS))


def test_draft_blocks_and_a_query_bias_have_no_effect(flash, tmp_path):
    keys = {"step35.block_count": 6, "step35.nextn_predict_layers": 1}
    extra = dict.fromkeys(["blk.5.nextn.enorm.weight", "blk.0.attn_q.bias"], np.ones(32, "f4"))
    path = step35_variant(tmp_path / "a.gguf", keys, extra)
    assert torch.equal(step35.load(path)(TOKENS), flash(TOKENS))


def test_the_embedded_tokenizer_equals_the_original(model, tmp_path):
    loaded = models.load_model(step35_with_tokenizer(tmp_path / "a.gguf"))
    text = models.default_texts()[1].content[:5000] + "naïve 你好<|endoftext|>  \n"
    assert torch.equal(loaded.tokenize(text), model.tokenize(text))
    assert loaded.tokenizer.decode(loaded.tokenize(text)) == text
    assert loaded.start_tokens.tolist() == []
    with_bos = step35_with_tokenizer(tmp_path / "b.gguf", {"tokenizer.ggml.add_bos_token": True})
    assert models.load_model(with_bos).start_tokens.tolist() == [0]


def test_an_unknown_tokenizer_is_refused_only_when_text_needs_it(flash, tmp_path):
    model = step35.load(step35_with_tokenizer(tmp_path / "a.gguf", pre="martian"))
    assert model(TOKENS).shape == (1, 12, 1024)
    with pytest.raises(InputError, match="pre-tokenizer 'martian' is not implemented"):
        step35.read_heads(model, "text")
    with pytest.raises(InputError, match="has no tokenizer; give it token ids"):
        step35.read_heads(flash, "text")


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"rope.scaling.type": "yarn"}, {}, "rope.scaling.type = 'yarn' is not implemented"),
        ({"expert_group_count": 2}, {}, "expert_group_count = 2 is not implemented"),
        ({"expert_gating_func": 4}, {}, "expert_gating_func must be one of"),
        ({"expert_used_count": 7}, {}, "top_k is 7, but there are 6"),
        ({"block_count": 4_000_000_000}, {}, "the limit is 1 to 1,000 layers"),
        ({"embedding_length": 4_000_000_000}, {}, "GB as float32"),
        ({"embedding_length": 64}, {}, r"has shape \(96, 32\), but the config implies \(96, 64\)"),
        ({"attention.sliding_window": None}, {}, "attention.sliding_window is missing"),
        ({"attention.head_count": [4, 6]}, {}, "has 2 entries for 5 layers"),
        ({"attention.head_count_kv": 0}, {}, "key-value heads must be"),
        ({"rope.freq_base": "high"}, {}, "rope.freq_base must be a number"),
        ({}, {"blk.0.attn_q.scale": np.ones(1, "f4")}, "blk.0.attn_q.scale is not implemented"),
        ({}, {"blk.2.ffn_up_shexp.weight": None}, "blk.2.ffn_up_shexp.weight is missing"),
        ({}, {"rope_freqs.weight": np.ones(2, "f4")}, "need 4 rope factors"),
        ({}, {"output_norm.weight": np.full(32, np.nan, "f4")}, "output_norm.weight holds 32 NaN"),
    ],
)
def test_a_gguf_that_we_cannot_run_is_refused_by_name(keys, tensors, message, tmp_path):
    keys = {f"step35.{key}": value for key, value in keys.items()}
    with pytest.raises(InputError, match=rf"a\.gguf: .*{message}"):
        step35.load(step35_variant(tmp_path / "a.gguf", keys, tensors))


@pytest.mark.parametrize(
    "change",
    [
        {"query_pre_attn_scalar": 9},
        {"partial_rotary_factors": 1.0},
        {"rope_scaling": {"rope_type": "yarn"}},
        {"rope_theta": [1, 2, 3, 4]},
        {"zero_centered": False},
        {"hidden_act": "gelu"},
        {"model_type": "gpt2"},
    ],
)
def test_a_hub_feature_that_we_lack_is_refused_by_name(change, hub):
    edit_config(hub, **change)
    with pytest.raises(InputError, match=f"{next(iter(change))}.* is not implemented"):
        step35.load(hub)


def test_other_models_are_refused_with_the_reason(folder, tmp_path):
    edit_tensors(folder, lambda t: t.update({"model.layers.0.mlp.up_proj.bias": torch.ones(256)}))
    with pytest.raises(InputError, match=r"up_proj\.bias is not implemented"):
        step35.load(folder)
    edit_config(folder, rope_parameters={"rope_type": "dynamic"})
    with pytest.raises(InputError, match="rope_type = 'dynamic' is not implemented"):
        step35.load(folder)
    with pytest.raises(InputError, match="architecture 'mamba' is not implemented"):
        step35.load(write_gguf(tmp_path / "a.gguf", {"general.architecture": "mamba"}, {}))
    with pytest.raises(InputError, match="is an adapter"):
        step35.load(STEP35 / "flash-like.lora.gguf")
    with pytest.raises(InputError, match="device 'abacus' cannot be used"):
        step35.load(TINY_LLAMA, device="abacus")


def test_a_config_as_windows_saves_it_gives_the_same_model(hub):
    clean, config = step35.load(hub)(TOKENS), json.loads((hub / "config.json").read_text())
    text = json.dumps(config, indent=4, sort_keys=True)
    (hub / "config.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert torch.equal(step35.load(hub)(TOKENS), clean)


def test_adapter_files_are_checked(flash, tmp_path):
    keys, vector = {"general.architecture": "controlvector"}, np.ones(32, "f4")
    good = write_gguf(tmp_path / "good.gguf", keys, {"direction.2": vector})
    by_hand = flash(TOKENS, edits={"l_out-2": lambda x: x + 3})
    assert torch.equal(step35.Steer(good, 3).apply(flash)(TOKENS), by_hand)
    with pytest.raises(InputError, match=r"direction\.5 .* does not fit layers 1 to 4"):
        step35.Steer(write_gguf(tmp_path / "a.gguf", keys, {"direction.5": vector})).apply(flash)
    with pytest.raises(InputError, match="not a Step35 LoRA adapter"):
        step35.Lora(good).apply(flash)
    with pytest.raises(InputError, match=r"do not fit token_embd\.weight"):
        step35.Lora(STEP35 / "flash-like.lora.gguf").apply(step35.load(STEP35 / "q8-mixed.gguf"))
