"""Load a checkpoint as a transformers module, through transformers' own Auto classes and rules."""

import copy
import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from workbench.checkpoints.checkpoint import Checkpoint, check_rope
from workbench.checkpoints.names import unwrapped
from workbench.checkpoints.tensors import Catalog, check_finite
from workbench.checkpoints.tokenizers import transformers_errors
from workbench.checkpoints.typed_keys import MAX_LAYERS
from workbench.core.errors import InputError, naming, warn
from workbench.models.name_map import Conversion, NameMap, RowNumbers

# The last two hold the wrappers for vision and audio that have no class for text alone.
_AUTO_CLASSES = {
    "AutoModelForCausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "AutoModelForMultimodalLM": "MODEL_FOR_MULTIMODAL_LM_MAPPING",
    "AutoModelForSeq2SeqLM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
}
_EXPERTS = "eager"  # one product per expert, which calibration can see
LOAD_OPTIONS: dict[str, Any] = {
    "dtype": torch.float32,
    "output_loading_info": True,
    "ignore_mismatched_sizes": True,  # reported by name instead
    "use_kernels": False,  # they are code from the hub
    "experts_implementation": _EXPERTS,
}


class NotCausalError(InputError):
    """The checkpoint is, by its nature, no model that predicts the next token of a text."""


def skeleton(name: str, settings: Mapping[str, Any]) -> Any:
    """Build the module that a config describes, on the meta device."""
    import transformers

    if (kind := settings.get("model_type")) is None:
        raise NotCausalError(f"{name}: cannot run without a config.json naming its model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"{name}: transformers {transformers.__version__} has no model of type {kind!r}, and "
            "remote code is never run"
        )
    layers = settings.get("num_hidden_layers", settings.get("n_layer", 0))
    if isinstance(layers, int) and layers > MAX_LAYERS:
        raise InputError(
            f"{name}: the config implies {layers:,} layers; the limit is {MAX_LAYERS:,}"
        )
    with naming(name):
        check_rope(settings)
    with transformers_errors(f"{name}: config.json"):
        with tempfile.TemporaryDirectory() as folder:  # only a file goes through all its rules
            Path(folder, "config.json").write_text(json.dumps(dict(settings)))
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        config.name_or_path = name
        if getattr(config, "activation_function", None) == "gelu_new":
            config.activation_function = "gelu_pytorch_tanh"  # the same curve, in one pass
        fitting = [
            a for a, known in _AUTO_CLASSES.items() if type(config) in getattr(transformers, known)
        ]
        if getattr(config, "is_encoder_decoder", False):
            raise NotCausalError(
                f"{name}: {kind} is an encoder-decoder, not a causal language model"
            )
        is_decoder = any(getattr(config, key, False) for key in ("is_decoder", "causal"))
        if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not is_decoder:
            raise NotCausalError(f"{name}: {kind} is an encoder, not a causal language model")
        if not fitting:
            raise NotCausalError(f"{name}: {kind} is not a causal language model")
        with torch.device("meta"):
            options = {"dtype": torch.float32, "trust_remote_code": False}
            return getattr(transformers, fitting[0]).from_config(config, **options)


def conversion_from(checkpoint: Catalog, module: Any) -> Conversion:
    """Apply transformers' own rules for renaming and fusing, to names and to row numbers."""
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    rules = conversion_mapping.get_model_conversion_mapping(module)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    # Stacking and joining work on any width, so experts need no stand-ins as large as they are.
    joining = loading.MergeModulelist, loading.Concatenate
    parameters = dict(module.named_parameters(remove_duplicate=False))
    numbers, renamed, jobs = RowNumbers(checkpoint), {}, {}
    for name in [*sorted(checkpoint.tensors, key=loading.dot_natural_key), *checkpoint.aliases]:
        for chosen in ((renamings, converters), ([], [])):
            target, pattern = loading.rename_source_key(
                unwrapped(name), *chosen, module.base_model_prefix, parameters
            )
            if target in parameters:
                break
        if target in parameters and pattern is None:
            renamed[name] = target
        elif target in parameters and name in numbers:
            if target not in jobs:
                rule = copy.deepcopy(by_pattern[pattern])
                jobs[target] = rule, all(isinstance(step, joining) for step in rule.operations)
            rule, narrow = jobs[target]
            rule.add_tensor(target, name, pattern, numbers.of(name, narrow=narrow))
    parts = [
        part
        for first, (rule, narrow) in jobs.items()
        for target, made in rule.convert(first, model=module, config=module.config).items()
        for part in numbers.parts(
            target, made[0] if isinstance(made, list) else made, narrow=narrow
        )
    ]
    return Conversion(checkpoint, renamed, parts)


def load_module(checkpoint: Checkpoint, empty: Any, *, lazy: bool) -> tuple[Any, Conversion]:
    """Load a module of `empty`'s class as float32. If `lazy`, matrices are left as zeros."""
    # transformers allocates whatever the config describes, stored or not.
    if (implied := empty.num_parameters()) > 2 * checkpoint.parameters:
        raise InputError(
            f"{checkpoint.name}: the config implies {implied:,} parameters, "
            f"but only {checkpoint.parameters:,} are stored"
        )
    with transformers_errors(checkpoint.name):
        conversion = conversion_from(checkpoint, empty)
        parameters = dict(empty.named_parameters(remove_duplicate=False))
        names = NameMap(conversion, parameters, None)
        pageable = names.pageable(checkpoint, parameters) if lazy else {}
        left_out = {
            part.matrix
            for live in pageable.values()
            for info in live
            for part in names.parts_in[info.name]
        }
        skipped = {checkpoint.matrices[name].tensor for name in left_out}
        # One that the module has no place for need only be named.
        placed = {
            name if alias in names.tensors else alias for alias, name in checkpoint.aliases.items()
        }
        unused = (
            {i.tensor for i in checkpoint.matrices.values() if lazy} - names.tensors.keys() - placed
        )
        tensors = {
            name: _zeros(info.shape) if name in unused else checkpoint.tensor(name).float()
            for name, info in checkpoint.tensors.items()
            if name not in skipped
        }
        tensors |= {a: tensors[name] for a, name in checkpoint.aliases.items() if name in tensors}
        tensors = {unwrapped(name): tensor for name, tensor in tensors.items()}
        zeros = {id(parameters[name]): _zeros(parameters[name].shape) for name in pageable}
        tensors |= {name: zeros[id(p)] for name, p in parameters.items() if id(p) in zeros}
        module, report = type(empty).from_pretrained(
            None, config=empty.config, state_dict=tensors, **LOAD_OPTIONS
        )
    return checked(checkpoint, module, report), conversion


def _zeros(shape: Any) -> torch.Tensor:
    return torch.zeros(()).expand(shape)


def checked(checkpoint: Checkpoint, module: Any, report: Mapping[str, Any]) -> Any:
    """Return the module, or refuse a missing tensor, which transformers would fill at random."""
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{checkpoint.name}: lacks {len(missing)} tensors, such as {missing[0]}")
    for name, stored, expected in sorted(report["mismatched_keys"]):
        raise InputError(
            f"{checkpoint.name}: {name} has shape {tuple(stored)}, but the config implies "
            f"{tuple(expected)}"
        )
    # A class for text alone leaves out a wrapper's other towers.
    is_whole = module.config.model_type == checkpoint.config.get(
        "model_type", module.config.model_type
    )
    if is_whole and (unused := sorted(set(report["unexpected_keys"]) - set(checkpoint.aliases))):
        warn(
            f"{checkpoint.name}: the model has no place for {len(unused)} tensors: {unused[0]}, ..."
        )
    for name, parameter in module.named_parameters():
        if any(parameter.stride()):
            check_finite(parameter.detach(), f"{checkpoint.name}: {name}")
    return module.eval().requires_grad_(False)
