"""Load a checkpoint as a transformers module, through transformers' own Auto classes and rules."""

import copy
import json
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from workbench.checkpoints.checkpoint import Checkpoint, check_rope
from workbench.checkpoints.names import unwrapped
from workbench.checkpoints.tensors import Catalog, check_finite
from workbench.checkpoints.tokenizers import transformers_errors
from workbench.checkpoints.typed_keys import MAX_LAYERS, TypedKeys
from workbench.core.errors import InputError, naming, warn
from workbench.families.plan import model_keys
from workbench.families.rope import rope_parameters
from workbench.models.name_map import Conversion, NameMap, RowNumbers

# The last two hold the wrappers for vision and audio that have no class for text alone.
_AUTO_CLASSES = {
    "AutoModelForCausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "AutoModelForMultimodalLM": "MODEL_FOR_MULTIMODAL_LM_MAPPING",
    "AutoModelForSeq2SeqLM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
}
_LOAD_OPTIONS: dict[str, Any] = {
    "dtype": torch.float32,
    "output_loading_info": True,
    "ignore_mismatched_sizes": True,  # reported by name instead
    "use_kernels": False,  # they are code from the hub
    "experts_implementation": "eager",  # one product per expert, which calibration can see
}
# The GGUF architectures that transformers reads for us. The tests compare each with llama.cpp.
ARCHITECTURES = (
    *("bloom", "falcon", "gemma2", "gemma3", "lfm2", "mamba", "minimax-m2", "nemotron"),
    *("phi3", "qwen2moe", "qwen35", "qwen35moe", "stablelm", "starcoder2"),
)
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}  # by which llama.cpp picks its attention's scale

# Each key, and the names that configs give it.
_PLAIN = {
    "attention.key_length": ["head_dim"],
    "attention.layer_norm_epsilon": ["norm_eps", "layer_norm_epsilon"],
    "expert_feed_forward_length": ["moe_intermediate_size"],
    "expert_shared_feed_forward_length": ["shared_expert_intermediate_size"],
}
# transformers reads these, or they only repeat a tensor's shape, or they change no logit.
_READ = {
    *("block_count", "context_length", "embedding_length", "feed_forward_length", "vocab_size"),
    *("attention.head_count", "attention.head_count_kv", "attention.value_length"),
    *("attention.layer_norm_rms_epsilon", "attention.recurrent_layers", "full_attention_interval"),
    *("expert_count", "expert_used_count", "nextn_predict_layers"),
    *("ssm.conv_kernel", "ssm.inner_size", "ssm.state_size", "ssm.time_step_rank"),
    *("ssm.group_count", "shortconv.l_cache", "use_parallel_residual", "tensor_data_layout"),
    *("rope.dimension_count", "rope.dimension_sections", "rope.freq_base", "rope.scale_linear"),
    *("rope.scaling.type", "rope.scaling.factor", "rope.scaling.original_context_length"),
    "rope.scaling.finetuned",
}
_OF_GEMMA = {
    *("attention.sliding_window", "rope.freq_base_swa"),
    *("attn_logit_softcapping", "final_logit_softcapping"),
}
# Those that are implemented at one value alone.
_FIXED = {
    "attention.causal": True,
    "ssm.dt_b_c_rms": False,
    "rope.scaling.attn_factor": 1,
    "expert_gating_func": 2,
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
            None, config=empty.config, state_dict=tensors, **_LOAD_OPTIONS
        )
    return _checked(checkpoint, module, report), conversion


def _zeros(shape: Any) -> torch.Tensor:
    return torch.zeros(()).expand(shape)


def _checked(checkpoint: Checkpoint, module: Any, report: Mapping[str, Any]) -> Any:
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


def load_foreign_gguf(file: Checkpoint) -> Any:
    """Load a GGUF of a family outside the registry, with llama.cpp's settings.

    transformers reads the tensors and the sizes. It passes over most other keys, and takes some
    other model's values in their place, so they are read here. A key that neither reads is refused.
    """
    import transformers

    where: dict[str, Any] = {"gguf_file": file.files[0].name, "trust_remote_code": False}
    with naming(file.name), transformers_errors(file.name):
        keys = _checked_keys(file)
        theirs = transformers.AutoConfig.from_pretrained(file.folder, **where)
        config = type(theirs).from_dict(_as_llama_cpp(theirs.to_dict(), keys, file))
        module, report = transformers.AutoModelForCausalLM.from_pretrained(
            file.folder,
            config=config,
            quantization_config=transformers.GgufConfig(dequantize=True),
            **where,
            **_LOAD_OPTIONS,
        )
    return _checked(file, module, report)


def _checked_keys(file: Checkpoint) -> TypedKeys:
    keys, architecture = model_keys(file), file.keys.get("general.architecture")
    if architecture not in ARCHITECTURES:
        raise InputError(
            f"GGUF architecture {architecture!r} cannot be run alone; give the checkpoint that it "
            "was made from too, as the reference"
        )
    if len(file.files) > 1:
        raise InputError("to run a split GGUF of this architecture, join it with llama-gguf-split")
    known = {*_PLAIN, *_READ, *_FIXED, *(_OF_GEMMA if architecture in _GEMMA_27B_LAYERS else ())}
    if architecture == "phi3":
        known.add("attention.sliding_window")  # llama.cpp ignores it
    unread = [key for key in keys.values if key not in known]
    if unread := unread + [name for name in file.tensors if re.search("^rope_|attn_norm_2", name)]:
        raise InputError(f"{unread[0]} is not implemented for {architecture!r}")
    for key, value in _FIXED.items():
        keys.refuse_unless(key, value)
    return keys


def _as_llama_cpp(config: dict[str, Any], keys: TypedKeys, file: Checkpoint) -> dict[str, Any]:
    architecture = file.keys["general.architecture"]
    for key, names in _PLAIN.items():
        config |= {
            name: keys.values[key] for name in names if name in config and key in keys.values
        }
    config |= {"tie_word_embeddings": "output.weight" not in file.tensors, "pad_token_id": None}
    if not config.get("rope_parameters"):
        return config
    heads = keys.size("attention.head_count")
    head_width = keys.size("attention.key_length", keys.size("embedding_length") // heads)
    rope = rope_parameters(keys, file)
    if architecture in _GEMMA_27B_LAYERS:
        keys.refuse_unless("rope.dimension_count", head_width)
        is_27b = keys.layer_count("block_count") == _GEMMA_27B_LAYERS[architecture]
        scalar = keys.size("embedding_length") // heads if is_27b else head_width
        return config | _gemma(architecture, keys, rope) | {"query_pre_attn_scalar": scalar}
    share = keys.size("rope.dimension_count", head_width) / head_width
    if share != 1 and "partial_rotary_factor" not in config["rope_parameters"]:
        keys.refuse_unless("rope.dimension_count", head_width)
    config.pop("partial_rotary_factor", None)
    rope = config["rope_parameters"] | rope | {"partial_rotary_factor": share}
    return config | {"rope_parameters": rope}


def _gemma(architecture: str, keys: TypedKeys, rope: dict[str, Any]) -> dict[str, Any]:
    if architecture == "gemma2":
        keys.refuse_unless("rope.freq_base_swa", rope["rope_theta"])
        return {
            "rope_parameters": rope,
            "sliding_window": keys.size("attention.sliding_window", 4096),
            "attn_logit_softcapping": keys.get("attn_logit_softcapping", float, 50.0),
            "final_logit_softcapping": keys.get("final_logit_softcapping", float, 30.0),
        }
    sliding = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa", float, 1e4)}
    config = {
        "rope_parameters": {"full_attention": rope, "sliding_attention": sliding},
        "final_logit_softcapping": keys.get("final_logit_softcapping", float, 0.0) or None,
    }
    if not keys.get("attention.sliding_window", int, 0):
        return config | {"layer_types": ["full_attention"] * keys.layer_count("block_count")}
    return config
