"""Other families by way of a template. The templates are written here with the `gguf` package."""

import pytest
import torch
from builders import (
    TINY_LLAMA,
    edit_tensors,
    llama_as_gguf,
    llama_logits,
    write_gguf,
)
from family_builders import PROMPT, byte_level, miniature
from safetensors.torch import load_file
from template_builders import save_miniature, write_template

from workbench import InputError, WorkbenchWarning, convert, ggufio, models
from workbench.cli import main
from workbench.convert.converting import gguf_contents


@pytest.fixture
def neox(tmp_path):
    return tmp_path / "neox", save_miniature("gptneox", tmp_path / "neox")


def test_a_16_bit_template_gives_the_checkpoints_own_values(neox, tmp_path):
    (folder, module), out = neox, tmp_path / "out.gguf"
    template = write_template("gptneox", module, tmp_path / "f16.gguf", torch.float16, alignment=64)
    assert main(["gguf", "convert", str(folder), str(out), "--template", str(template)]) == 0
    differing = ggufio.diff(
        out, write_template("gptneox", module, tmp_path / "f32.gguf", alignment=64)
    ).name
    assert {*differing} == {
        "general.alignment",
        "general.file_type",
        "general.quantization_version",
    }
    (part,) = gguf_contents(models.open_checkpoint(folder), template).rows("blk.1.attn_qkv.weight")
    assert part.matrix == "gpt_neox.layers.1.attention.query_key_value.weight"
    assert part.rows[[0, 16, 64]].tolist() == [0, 48, 16]


@pytest.mark.peer
def test_llama_cpp_runs_a_file_made_from_a_template(neox, tmp_path):
    (folder, module), out = neox, tmp_path / "out.gguf"
    convert.to_gguf(
        folder, out, template=write_template("gptneox", module, tmp_path / "a.gguf", torch.float16)
    )
    expected = module(models.load_model(folder).tokenize(PROMPT)[None]).logits[0, -1]
    torch.testing.assert_close(llama_logits(out, PROMPT), expected, atol=5e-3, rtol=0)


def test_stacks_joins_and_changed_vectors_are_found(tmp_path):
    folder = tmp_path / "moe"
    miniature(
        folder,
        "olmoe",
        byte_level(),
        {"num_experts": 3, "num_experts_per_tok": 2, "num_hidden_layers": 1},
    )
    stored = {
        k.removeprefix("model.layers.0."): v
        for k, v in load_file(folder / "model.safetensors").items()
    }
    ups = torch.stack([stored[f"mlp.experts.{n}.up_proj.weight"] for n in range(3)])
    tensors = {
        "blk.0.ffn_up_exps.weight": ups,
        "blk.0.attn_qkv.weight": torch.cat([stored[f"self_attn.{x}_proj.weight"] for x in "qkv"]),
        "blk.0.attn_norm.weight": stored["input_layernorm.weight"] + 1,
        "blk.0.ssm_a": -stored["post_attention_layernorm.weight"].exp()[:, None],
        "rope_freqs.weight": torch.ones(8),
    }
    template = write_gguf(
        tmp_path / "a.gguf",
        {"general.architecture": "x"},
        {k: v.numpy() for k, v in tensors.items()},
    )
    with pytest.warns(WorkbenchWarning, match="7 matrices are not in the template"):
        contents = gguf_contents(models.open_checkpoint(folder), template)
    assert [part.matrix.split(".")[5] for part in contents.rows("blk.0.ffn_up_exps.weight")] == [
        *"012"
    ]
    assert [len(part.rows) for part in contents.rows("blk.0.attn_qkv.weight")] == [64, 32, 32]
    assert list(contents.plain_types("q8_0").values()) == ["Q8_0", "Q8_0", "F32", "F32", "F32"]
    contents.write(tmp_path / "out.gguf", contents.plain_types("f32"))
    assert "tensor" not in {*ggufio.diff(tmp_path / "out.gguf", template).kind}


@pytest.mark.parametrize(
    ("changed", "named"),
    [
        ("model.layers.2.self_attn.k_proj.weight", "blk.2.attn_k"),
        ("model.norm.weight", "output_norm"),
    ],
)
def test_a_template_of_another_model_is_refused(changed, named, folder, tmp_path):
    template = llama_as_gguf(tmp_path / "a.gguf")
    convert.to_gguf(folder, tmp_path / "out.gguf", template=template)
    edit_tensors(folder, lambda tensors: tensors[changed].view(-1)[7].mul_(1.02))
    with pytest.raises(InputError, match=f"nothing in it matches {named}"):
        convert.to_gguf(folder, tmp_path / "out.gguf", template=template)


def test_a_quantized_template_is_refused_and_none_is_overwritten(tmp_path):
    template = convert.to_gguf(TINY_LLAMA, tmp_path / "a.gguf", "q8_0").paths[0]
    with pytest.raises(InputError, match="must be unquantized"):
        convert.to_gguf(TINY_LLAMA, tmp_path / "out.gguf", template=template)
    with pytest.raises(InputError, match="one of the input's own files"):
        convert.to_gguf(TINY_LLAMA, llama_as_gguf(template), template=template)


def one_tensor(path, name, values):
    return write_gguf(path, {"general.architecture": "x"}, {name: values.contiguous().numpy()})


@pytest.mark.filterwarnings("ignore:.*not in the template")
@pytest.mark.parametrize(
    ("stored", "change", "runs"),
    [
        ("self_attn.o_proj", lambda x: x.unflatten(1, (2, 2, -1)).mT.flatten(1), [(True, False)]),
        ("self_attn.o_proj", lambda x: x.unflatten(0, (2, -1)).mT, [(False, True)] * 2),
        ("input_layernorm", lambda x: x + 1, []),
    ],
    ids=["columns reordered", "heads transposed", "1 added in float16"],
)
def test_what_the_converter_does_is_followed(stored, change, runs, folder, tmp_path):
    edit_tensors(
        folder, lambda all: all.update({n: (t.float() / 3).half() for n, t in all.items()})
    )
    values = change(load_file(folder / "model.safetensors")[f"model.layers.0.{stored}.weight"])
    template = one_tensor(tmp_path / "a.gguf", name := "blk.0.x.weight", values.float())
    contents = gguf_contents(models.open_checkpoint(folder), template)
    assert [(run.columns is not None, run.transposed) for run in contents.rows(name)] == runs
    contents.write(tmp_path / "out.gguf", contents.plain_types("f32"))
    assert torch.equal(models.open_checkpoint(tmp_path / "out.gguf").tensor(name), values.float())


@pytest.mark.filterwarnings("ignore:.*not in the template")
def test_a_draft_layer_follows_the_last_layer(folder, tmp_path):
    edit_tensors(folder, lambda all: all.update({"mtp.layers.0.fc.weight": torch.eye(32)}))
    checkpoint = models.open_checkpoint(folder)
    name = f"blk.{checkpoint.size('num_hidden_layers')}.nextn.eh_proj.weight"
    (run,) = gguf_contents(checkpoint, one_tensor(tmp_path / "a.gguf", name, torch.eye(32))).rows(
        name
    )
    assert run.matrix == "mtp.layers.0.fc.weight"


def test_a_norm_with_a_row_for_each_head_stays_float32(tmp_path):
    module = save_miniature("command-r", folder := tmp_path / "cohere")
    with pytest.raises(InputError, match="'cohere' cannot be converted without --template"):
        convert.to_gguf(folder, out := tmp_path / "out.gguf")
    template = write_template("command-r", module, tmp_path / "a.gguf")
    tensors = convert.to_gguf(folder, out, "q8_0", template=template).tensors
    assert [tensors[f"blk.0.attn_{x}.weight"].type for x in ("q", "q_norm")] == ["Q8_0", "F32"]
