"""A GGUF file's `general` keys: its name, size label, licence and the author's sampling."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf

from workbench.checkpoints.typed_keys import TypedKeys
from workbench.core.errors import first_line, naming, warn
from workbench.core.files import clean_text, json_object
from workbench.core.hub import public_name
from workbench.core.side_files import CARD
from workbench.families.plan import GgufPlan
from workbench.ggufio.pretokenizers import loadable_name
from workbench.ggufio.values import encode_key

# Those that a file made from another GGUF takes over.
COPIED = ("general.sampling.", "general.license", "general.size_label")
_GENERATION = "generation_config.json"
_SAMPLING = {
    "temperature": "temp",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
_LICENCE = {"license": "license", "license_name": "license.name", "license_link": "license.link"}


def general_keys(source: str, plan: GgufPlan, files: Mapping[str, bytes]) -> dict[str, Any]:
    """Return the `general` keys, from the model's name, its tensors and its side files."""
    path = Path(public_name(source))
    name = path.stem if path.suffix.lower() in (".gguf", ".wbk", ".safetensors") else path.name
    keys = {"name": loadable_name(name), "size_label": _size_label(name, plan)}
    if CARD in files:
        keys |= _licence(files[CARD])
    if _GENERATION in files:
        keys |= _sampling(
            TypedKeys(json_object(clean_text(files[_GENERATION], _GENERATION), _GENERATION))
        )
    return {f"general.{key}": value for key, value in keys.items()}


def _size_label(name: str, plan: GgufPlan) -> str:
    """Return the size in the model's name, such as 135M, or else count one, such as 8x7.2B."""
    sizes = {tensor: math.prod(shape) for tensor, shape in plan.shapes.items()}
    total, experts = sum(sizes.values()), plan.keys.get("expert_count", 0)
    routed = sum(size for tensor, size in sizes.items() if "_exps." in tensor)
    named = gguf.Metadata.get_model_id_components(name, total)[-1]
    return named or gguf.size_label(total, total - routed, routed // (experts or 1), experts)


def _licence(card: bytes) -> dict[str, str]:
    from huggingface_hub import ModelCard

    try:
        text = clean_text(card, CARD)
        about: Any = ModelCard(text, True).data if text.lstrip().startswith("---") else {}
    except Exception as error:  # YAML has errors of its own
        warn(f"{CARD} cannot be read, so the file names no licence: {first_line(error)}")
        return {}
    given = {key: about[field] for field, key in _LICENCE.items() if about.get(field)}
    return {k: ",".join(map(str, v)) if isinstance(v, list) else str(v) for k, v in given.items()}


def _sampling(settings: TypedKeys) -> dict[str, Any]:
    with naming(_GENERATION):
        keys = {key: settings.get(field, float, None) for field, key in _SAMPLING.items()}
        if (top_k := settings.get("top_k", int, None)) is not None:
            keys["top_k"] = encode_key("general.sampling.top_k", "i32", top_k)
    return {f"sampling.{key}": value for key, value in keys.items() if value is not None}
