import json
import re

import pytest
from builders import TINY_LLAMA
from core.test_hub import hub as hub
from mock_hub import REPO

from workbench import InputError, convert
from workbench.cli import main


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "mamba"}, "'mamba' cannot be converted"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "'dynamic' is not implemented"),
    ],
)
def test_a_config_is_refused_before_any_weight_is_fetched(change, message, hub, tmp_path):
    files = {path.name: path.read_bytes() for path in TINY_LLAMA.iterdir()}
    config = json.dumps(json.loads(files["config.json"]) | change).encode()
    hub.revisions["main"] = files | {"config.json": config}
    with pytest.raises(InputError, match=f"^{REPO}: .*{message}"):
        convert.to_gguf(REPO, tmp_path / "a.gguf")
    assert "config.json" in hub.fetched
    assert "model.safetensors" not in hub.fetched


@pytest.mark.parametrize(
    ("change", "command", "message"),
    [
        ({"model_type": "bert"}, "evaluate", "is an encoder"),
        ({"quantization_config": {"quant_method": "fp8"}}, "evaluate", r"quantized \(FP8\)"),
        ({"model_type": "martian"}, "compress a.wbk", "--method data-free"),
        ({"model_type": "mamba"}, "compress a.gguf --bits 5", "cannot be converted"),
        ({"vocab_size": 10**8}, "compress a.wbk --memory 8GB", "needs at least .* GB"),
        ({}, "compress a.wbk --dry-run", "1 MB to download"),
    ],
)
def test_commands_answer_from_the_config_alone(
    change, command, message, hub, tmp_path, capsys, monkeypatch
):
    files = {path.name: path.read_bytes() for path in TINY_LLAMA.iterdir()}
    config = json.dumps(json.loads(files["config.json"]) | change).encode()
    hub.revisions["main"] = files | {"config.json": config}
    monkeypatch.chdir(tmp_path)
    verb, *options = command.split()
    assert main([verb, REPO, *options]) == bool(change)
    assert re.search(message, "".join(capsys.readouterr()))
    assert "model.safetensors" not in hub.fetched
