import json

import pytest
from builders import TINY_LLAMA
from core.test_hub import hub as hub
from mock_hub import REPO

from workbench import InputError, convert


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
