"""A causal language model that can run, in float32, through transformers."""

import copy
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from workbench.errors import InputError, WorkbenchError, check_count, first_line, warn
from workbench.files import StrPath
from workbench.models.checkpoint import Checkpoint, open_checkpoint
from workbench.models.shards import DTYPE_NAMES
from workbench.models.tensors import TensorInfo, TensorSource, check_finite

_TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model", "vocab.txt")


class Model(TensorSource):
    """A transformers `module` with its `tokenizer`. Its matrices go by the module's names.

    `stored_bits` is the bits per weight that savings are counted against; by default the
    module's own.
    """

    def __init__(
        self, module: Any, tokenizer: Any, name: str = "model", *, stored_bits: float | None = None
    ) -> None:
        self.module, self.tokenizer, self._stored_bits = module, tokenizer, stored_bits
        first_name: dict[int, str] = {}
        tensors, aliases = {}, {}
        for key, parameter in module.named_parameters(remove_duplicate=False):
            if first_name.setdefault(id(parameter), key) != key:
                aliases[key] = first_name[id(parameter)]
                continue
            nbytes = round(parameter.numel() * (stored_bits or 8 * parameter.element_size()) / 8)
            shape, dtype = tuple(parameter.shape), DTYPE_NAMES[parameter.dtype]
            tensors[key] = TensorInfo(key, shape, dtype, nbytes)
        super().__init__(name, tensors, module.config.to_dict(), aliases)

    def _read(self, name: str, expert: int | None) -> Tensor:
        tensor: Tensor = self.module.get_parameter(name).detach()
        return (tensor if expert is None else tensor[expert]).to("cpu", copy=True)

    @property
    def context(self) -> int | None:
        """The most tokens the model reads at once, if its config says."""
        return getattr(self.module.config.get_text_config(), "max_position_embeddings", None)

    def tokenize(self, text: str) -> Tensor:
        """Token ids, with no special token added."""
        ids = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        known = self.module.get_input_embeddings().num_embeddings
        if ids and max(ids) >= known:
            raise InputError(
                f"{self.name}: its tokenizer gives id {max(ids)} of {known} embeddings"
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
            output = self.module(tokens[None].to(self.module.device), use_cache=False)
        logits: Tensor = output.logits[0].float().cpu()
        check_finite(logits, f"{self.name}: its output")
        return logits

    def generate(self, prompt: str, tokens: int = 24) -> str:
        """What follows `prompt` when the likeliest token is always taken."""
        from transformers import GenerationConfig

        check_count("tokens", tokens)
        ids = torch.cat([self.start_tokens, self.tokenize(prompt)]).to(self.module.device)
        if not len(ids) or (self.context and len(ids) + tokens > self.context):
            raise InputError(
                f"the prompt has {len(ids)} tokens; it needs at least one, and room for {tokens} "
                f"more in a context of {self.context}"
            )
        end = self.tokenizer.eos_token_id
        greedy = GenerationConfig(
            max_new_tokens=tokens,
            do_sample=False,
            repetition_penalty=1.0,
            eos_token_id=end,
            pad_token_id=end,
        )
        with self.running():
            whole = self.module.generate(
                ids[None], greedy, attention_mask=torch.ones_like(ids[None])
            )
        # Decoded together, since some tokenizers drop the space that starts a text.
        return str(self.tokenizer.decode(whole[0]).removeprefix(self.tokenizer.decode(ids)))

    @contextmanager
    def running(self) -> Iterator[None]:
        if self.module.training:
            raise InputError(f"{self.name}: is in training mode; call .eval() on its module")
        with torch.no_grad():
            yield

    def with_matrices(self, matrices: Mapping[str, Tensor], name: str | None = None) -> "Model":
        """A copy with these [outputs, inputs] matrices. It shares every other tensor with this."""
        parameters = dict(self.module.named_parameters())
        changed: dict[str, Tensor] = {}
        for key, matrix in matrices.items():
            info = self.find(key)
            if tuple(matrix.shape) != info.shape:
                raise InputError(f"{info.name} has shape {info.shape}, not {tuple(matrix.shape)}")
            check_finite(matrix, f"the new {info.name}")
            original = parameters[info.tensor].detach()
            if info.expert is None and not info.transposed:
                changed[info.tensor] = matrix.detach().to(original)
                continue
            if info.tensor not in changed:
                changed[info.tensor] = original.clone()
            info.view(changed[info.tensor]).copy_(matrix.detach())
        # deepcopy takes what its memo already holds, so this swaps tensors and keeps ties.
        memo = {id(tensor): tensor for tensor in (*parameters.values(), *self.module.buffers())}
        for key, tensor in changed.items():
            memo[id(parameters[key])] = torch.nn.Parameter(tensor, requires_grad=False)
        module = copy.deepcopy(self.module, memo)
        name = name or f"{self.name}, changed"
        return Model(module, self.tokenizer, name, stored_bits=self._stored_bits)


ModelSource = StrPath | Checkpoint | Model


def load_model(source: ModelSource) -> Model:
    """Load a checkpoint that has a config and a tokenizer. Takes 4 bytes of memory a weight."""
    if isinstance(source, Model):
        return source
    checkpoint = open_checkpoint(source)
    with _transformers_errors(checkpoint.name):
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
    infos = checkpoint.matrices.values()
    bits = 8 * sum(i.nbytes for i in infos) / sum(i.shape[0] * i.shape[1] for i in infos)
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
    if not any((checkpoint.folder / name).exists() for name in _TOKENIZER_FILES):
        raise InputError(f"{checkpoint.name}: cannot run without a tokenizer.json beside it")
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
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[config_class]
    _check_size(checkpoint, model_class, config)
    with tempfile.TemporaryDirectory() as clean:
        checkpoint.copy_side_files(Path(clean))
        tokenizer = transformers.AutoTokenizer.from_pretrained(clean, trust_remote_code=False)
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


@contextmanager
def _transformers_errors(name: str) -> Iterator[None]:
    """Silence transformers' reports, and turn its many kinds of refusal into one."""
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except (WorkbenchError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"{name}: transformers cannot load it: {first_line(error)}") from error
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
