"""A transformers module as a model's backend, and how a checkpoint becomes one."""

import copy
from typing import Any

import torch
from torch import Tensor

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.tensors import Catalog, check_finite
from workbench.checkpoints.tokenizers import load_tokenizer, transformers_errors
from workbench.core.errors import InputError, warn
from workbench.models.backend import Backend
from workbench.models.name_map import Conversion, RowNumbers

_LOAD_OPTIONS: dict[str, Any] = {
    "dtype": torch.float32,
    "output_loading_info": True,
    "ignore_mismatched_sizes": True,  # reported by name instead
    "use_kernels": False,  # they are code from the hub
    "experts_implementation": "eager",  # one product per expert, which calibration can see
}


class TransformersBackend(Backend):
    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.config = dict(module.config.to_dict())
        self.context = getattr(module.config.get_text_config(), "max_position_embeddings", None)
        self.vocabulary = int(module.get_input_embeddings().num_embeddings)

    def forward(self, tokens: Tensor, *, last_only: bool = False) -> Tensor:
        module = self.module.base_model if last_only else self.module
        output: Tensor = module(tokens, use_cache=False, return_dict=True)[0]
        return output

    def greedy(self, ids: Tensor, count: int, stop: int | None) -> Tensor:
        return self._generate(ids, count, do_sample=False, eos_token_id=stop, pad_token_id=stop)

    def sample(self, ids: Tensor, count: int, seed: int) -> Tensor:
        plain = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0}
        with torch.random.fork_rng([ids.device] if ids.is_cuda else []):
            torch.manual_seed(seed)
            return self._generate(ids, count, min_new_tokens=count, pad_token_id=0, **plain)

    def _generate(self, ids: Tensor, count: int, **options: Any) -> Tensor:
        from transformers import GenerationConfig

        config = GenerationConfig(max_new_tokens=count, repetition_penalty=1.0, **options)
        whole: Tensor = self.module.generate(ids, config, attention_mask=torch.ones_like(ids))
        return whole[:, ids.shape[1] :]

    def conversion(self) -> Conversion:
        return Conversion(Catalog("", {}, self.config, {}), {})


def conversion_from(checkpoint: Catalog, module: Any) -> Conversion:
    """Apply transformers' own rules for renaming and fusing, to names and to row numbers."""
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    rules = conversion_mapping.get_model_conversion_mapping(module)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    parameters = dict(module.named_parameters(remove_duplicate=False))
    numbers, renamed, jobs = RowNumbers(checkpoint), {}, {}
    for name in [*sorted(checkpoint.tensors, key=loading.dot_natural_key), *checkpoint.aliases]:
        for chosen in ((renamings, converters), ([], [])):
            target, pattern = loading.rename_source_key(
                name, *chosen, module.base_model_prefix, parameters
            )
            if target in parameters and pattern is None:
                renamed[name] = target
            elif target in parameters and name in numbers:
                if target not in jobs:
                    jobs[target] = copy.deepcopy(by_pattern[pattern])
                jobs[target].add_tensor(target, name, pattern, numbers[name])
            if target in parameters:
                break
    parts = [
        part
        for first, job in jobs.items()
        for target, made in job.convert(first, model=module, config=module.config).items()
        for part in numbers.parts(target, made[0] if isinstance(made, list) else made)
    ]
    return Conversion(checkpoint, renamed, parts)


def load_module(checkpoint: Checkpoint) -> tuple[Any, Any]:
    """The float32 module, and its tokenizer."""
    with transformers_errors(checkpoint.name):
        load = _load_gguf if checkpoint.is_gguf else _load_safetensors
        module, report, tokenizer = load(checkpoint)
    # transformers would fill the gaps with random numbers.
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{checkpoint.name}: lacks {len(missing)} tensors, such as {missing[0]}")
    for name, stored, expected in sorted(report["mismatched_keys"]):
        raise InputError(
            f"{checkpoint.name}: {name} has shape {tuple(stored)}, but the config implies "
            f"{tuple(expected)}"
        )
    if unused := sorted(report["unexpected_keys"]):
        warn(
            f"{checkpoint.name}: the model has no place for {len(unused)} tensors: {unused[0]}, ..."
        )
    for name, parameter in module.named_parameters():
        check_finite(parameter.detach(), f"{checkpoint.name}: {name}")
    return module.eval().requires_grad_(False), tokenizer


def _load_safetensors(checkpoint: Checkpoint) -> tuple[Any, Any, Any]:
    import transformers

    if "model_type" not in checkpoint.config:
        raise InputError(
            f"{checkpoint.name}: cannot run without a config.json naming its model_type"
        )
    model_type = checkpoint.config["model_type"]
    known = model_type in transformers.CONFIG_MAPPING
    config_class: Any = transformers.CONFIG_MAPPING[model_type] if known else None
    if not known or config_class not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise InputError(
            f"{checkpoint.name}: transformers has no causal language model of type {model_type!r}, "
            "and remote code is never run"
        )
    layers = checkpoint.config.get("num_hidden_layers", checkpoint.config.get("n_layer", 0))
    if isinstance(layers, int) and layers > len(checkpoint.tensors):
        raise InputError(f"{checkpoint.name}: the config implies {layers:,} layers, which it lacks")
    config = config_class.from_dict(dict(checkpoint.config))
    if getattr(config, "activation_function", None) == "gelu_new":
        config.activation_function = "gelu_pytorch_tanh"  # the same curve, in one pass
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[config_class]
    _check_size(checkpoint, model_class, config)
    tokenizer = load_tokenizer(checkpoint)
    tensors = {name: checkpoint.tensor(name).float() for name in checkpoint.tensors}
    tensors |= {alias: tensors[name] for alias, name in checkpoint.aliases.items()}
    module, report = model_class.from_pretrained(
        None, config=config, state_dict=tensors, **_LOAD_OPTIONS
    )
    return module, report, tokenizer


def _check_size(checkpoint: Checkpoint, model_class: Any, config: Any) -> None:
    """transformers allocates whatever the config describes, stored or not."""
    with torch.device("meta"):
        implied = model_class._from_config(copy.deepcopy(config)).num_parameters()
    if implied > 2 * checkpoint.parameters:
        raise InputError(
            f"{checkpoint.name}: the config implies {implied:,} parameters, "
            f"but only {checkpoint.parameters:,} are stored"
        )


def _load_gguf(checkpoint: Checkpoint) -> tuple[Any, Any, Any]:
    import transformers

    if len(checkpoint.files) > 1:
        raise InputError(f"{checkpoint.name}: to run a split GGUF, join it with llama-gguf-split")
    where = {"gguf_file": checkpoint.files[0].name, "trust_remote_code": False}
    module, report = transformers.AutoModelForCausalLM.from_pretrained(
        checkpoint.folder,
        quantization_config=transformers.GgufConfig(dequantize=True),
        **where,
        **_LOAD_OPTIONS,
    )
    return module, report, transformers.AutoTokenizer.from_pretrained(checkpoint.folder, **where)
