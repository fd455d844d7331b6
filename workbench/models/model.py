"""A causal language model that can run, in float32: through transformers, or on our own graph."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.open import open_checkpoint
from workbench.checkpoints.shards import DTYPE_NAMES
from workbench.checkpoints.tensors import TensorInfo, TensorSource, check_device, check_finite
from workbench.checkpoints.tokenizers import load_tokenizer, transformers_errors
from workbench.core.errors import InputError, check_count, warn
from workbench.core.files import StrPath


class Model(TensorSource):
    """A transformers `module`, or a Step35 graph from `load_model`, with its `tokenizer`.

    `stored_bits` is the bits per weight that savings are counted against; by default the
    module's own.
    """

    def __init__(
        self, module: Any, tokenizer: Any, name: str = "model", *, stored_bits: float | None = None
    ) -> None:
        self.module, self.tokenizer, self._stored_bits = module, tokenizer, stored_bits
        self._parameters = self._named_parameters()
        first_name: dict[int, str] = {}
        tensors, aliases = {}, {}
        for key, parameter in self._parameters.items():
            if first_name.setdefault(id(parameter), key) != key:
                aliases[key] = first_name[id(parameter)]
                continue
            nbytes = round(parameter.numel() * (stored_bits or 8 * parameter.element_size()) / 8)
            shape, dtype = tuple(parameter.shape), DTYPE_NAMES[parameter.dtype]
            tensors[key] = TensorInfo(key, shape, dtype, nbytes)
        super().__init__(name, tensors, self._settings(), aliases)

    def _named_parameters(self) -> dict[str, Tensor]:
        return dict(self.module.named_parameters(remove_duplicate=False))

    def _settings(self) -> dict[str, Any]:
        return dict(self.module.config.to_dict())

    def _read(self, name: str, expert: int | None) -> Tensor:
        tensor = self._parameters[name].detach()
        return (tensor if expert is None else tensor[expert]).to("cpu", copy=True)

    @property
    def context(self) -> int | None:
        """The most tokens the model reads at once, if its config says."""
        return getattr(self.module.config.get_text_config(), "max_position_embeddings", None)

    @property
    def vocabulary(self) -> int:
        return int(self.module.get_input_embeddings().num_embeddings)

    def tokenize(self, text: str) -> Tensor:
        """Token ids, with no special token added."""
        ids = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        if ids and max(ids) >= self.vocabulary:
            raise InputError(
                f"{self.name}: its tokenizer gives id {max(ids)} of {self.vocabulary} embeddings"
            )
        return torch.tensor(ids, dtype=torch.long)

    @property
    def start_tokens(self) -> Tensor:
        """The BOS token if the tokenizer puts one before every text, else nothing."""
        first = self.tokenizer("a")["input_ids"][:1]
        return torch.tensor(
            first if first == [self.tokenizer.bos_token_id] else [], dtype=torch.long
        )

    def logits(self, tokens: Tensor) -> Tensor:
        """[time] token ids to [time, vocabulary] float32 logits."""
        with self.running():
            logits = self._forward(tokens[None].to(self.module.device))[0].float().cpu()
        check_finite(logits, f"{self.name}: its output")
        return logits

    def _forward(self, tokens: Tensor, *, last_only: bool = False) -> Tensor:
        """`last_only` spares the head, the costliest product, when only the blocks matter."""
        module = self.module.base_model if last_only else self.module
        output: Tensor = module(tokens, use_cache=False, return_dict=True)[0]
        return output

    def generate(self, prompt: str, tokens: int = 24) -> str:
        """What follows `prompt` when the likeliest token is always taken."""
        check_count("tokens", tokens)
        ids = torch.cat([self.start_tokens, self.tokenize(prompt)]).to(self.module.device)
        if not len(ids) or (self.context and len(ids) + tokens > self.context):
            raise InputError(
                f"the prompt has {len(ids)} tokens; it needs at least one, and room for {tokens} "
                f"more in a context of {self.context}"
            )
        with self.running():
            whole = self._continued(ids[None], tokens)[0]
        # Decoded together, since some tokenizers drop the space that starts a text.
        return str(self.tokenizer.decode(whole).removeprefix(self.tokenizer.decode(ids)))

    def _continued(self, ids: Tensor, count: int) -> Tensor:
        from transformers import GenerationConfig

        end = self.tokenizer.eos_token_id
        greedy = GenerationConfig(
            max_new_tokens=count,
            do_sample=False,
            repetition_penalty=1.0,
            eos_token_id=end,
            pad_token_id=end,
        )
        whole: Tensor = self.module.generate(ids, greedy, attention_mask=torch.ones_like(ids))
        return whole

    def _sampled(self, ids: Tensor, count: int) -> Tensor:
        """`count` ids after each row, drawn with the model's own odds and a fixed seed."""
        from transformers import GenerationConfig

        plain = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}
        options = GenerationConfig(
            min_new_tokens=count, max_new_tokens=count, do_sample=True, pad_token_id=0, **plain
        )
        with torch.random.fork_rng([ids.device] if ids.is_cuda else []):
            torch.manual_seed(0)
            whole: Tensor = self.module.generate(ids, options, attention_mask=torch.ones_like(ids))
        return whole[:, ids.shape[1] :]

    @contextmanager
    def running(self) -> Iterator[None]:
        if self.module.training:
            raise InputError(f"{self.name}: is in training mode; call .eval() on its module")
        with torch.no_grad():
            yield

    def with_matrices(self, matrices: Mapping[str, Tensor], name: str | None = None) -> "Model":
        """A copy with these [outputs, inputs] matrices. It shares every other tensor with this."""
        changed: dict[str, Tensor] = {}
        for key, matrix in matrices.items():
            info = self.find(key)
            if tuple(matrix.shape) != info.shape:
                raise InputError(f"{info.name} has shape {info.shape}, not {tuple(matrix.shape)}")
            check_finite(matrix, f"the new {info.name}")
            original = self._parameters[info.tensor].detach()
            if info.expert is None and not info.transposed:
                changed[info.tensor] = matrix.detach().to(original)
                continue
            if info.tensor not in changed:
                changed[info.tensor] = original.clone()
            info.view(changed[info.tensor]).copy_(matrix.detach())
        module, name = self._module_with(changed), name or f"{self.name}, changed"
        return type(self)(module, self.tokenizer, name, stored_bits=self._stored_bits)

    def on(self, device: str | torch.device | None) -> "Model":
        """This model on a device such as "cuda": a copy, unless it is there already."""
        if device is None or (where := check_device(device)) == self.module.device:
            return self
        moved = {name: self._parameters[name].detach().to(where) for name in self.tensors}
        module = self._module_with(moved).to(where)
        return type(self)(module, self.tokenizer, self.name, stored_bits=self._stored_bits)

    def _module_with(self, changed: Mapping[str, Tensor]) -> Any:
        # deepcopy takes what its memo already holds, so this swaps tensors and keeps ties.
        memo = {id(t): t for t in (*self._parameters.values(), *self.module.buffers())}
        for key, tensor in changed.items():
            memo[id(self._parameters[key])] = torch.nn.Parameter(tensor, requires_grad=False)
        return copy.deepcopy(self.module, memo)


ModelSource = StrPath | Checkpoint | Model | torch.nn.Module


def load_model(source: ModelSource) -> Model:
    """Load a checkpoint that has a config and a tokenizer. Takes 4 bytes of memory a weight.

    A Step35 checkpoint, or a graph from `workbench.step35.load`, runs on that graph.
    """
    from workbench.models.graph_backend import as_model  # built on this module, so imported late

    if isinstance(source, Model):
        return source
    if isinstance(source, torch.nn.Module):
        return as_model(source)
    checkpoint = open_checkpoint(source)
    if checkpoint.is_step35:
        return as_model(checkpoint)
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
    bits = checkpoint.bits_per_weight
    return Model(module.eval().requires_grad_(False), tokenizer, checkpoint.name, stored_bits=bits)


_LOAD_OPTIONS: dict[str, Any] = {
    "dtype": torch.float32,
    "output_loading_info": True,
    "ignore_mismatched_sizes": True,  # reported by name instead
    "use_kernels": False,  # they are code from the hub
    "experts_implementation": "eager",  # one product per expert, which calibration can see
}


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
