"""Run llama.cpp's converter on miniatures: `run_converter.py FOLDER...`.

PYTHONPATH must name llama.cpp's folder and its gguf-py. Each miniature gets a FOLDER-theirs.gguf,
with no tokenizer: the converter knows only published ones.
"""

import json
import sys
from pathlib import Path

if __name__ == "__main__":  # pytest imports this file too, without that path
    import conversion
    import gguf

    for folder in map(Path, sys.argv[1:]):
        config = json.loads((folder / "config.json").read_bytes())
        theirs = conversion.get_model_class(config["architectures"][0])
        changes = {"model_arch": theirs.model_arch, "set_vocab": lambda self: None, "no_mtp": True}
        out = folder.with_name(f"{folder.name}-theirs.gguf")
        if config["model_type"] == "gpt_neox":  # it knows only the older spelling
            config["rotary_pct"] = config["rope_parameters"]["partial_rotary_factor"]
        model = type("NoTokenizer", (theirs,), changes)
        model(folder, gguf.LlamaFileType.ALL_F32, out, hparams=config).write()
