"""A causal language model that can run: one interface, over transformers or our own graph."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.shards import check_dtype, pending_tensors, split_by_size, write_folder
from workbench.checkpoints.tensors import Catalog, TensorSource, check_device, check_finite
from workbench.checkpoints.tokenizers import transformers_errors
from workbench.core.errors import InputError, check_count, naming
from workbench.core.files import StrPath, as_path, atomic_folder
from workbench.core.progress import progress
from workbench.graph.step35 import Step35
from workbench.graph.trace import Editor, Edits, Trace
from workbench.models.backend import GraphBackend, InputEditor, TransformersBackend
from workbench.models.layout import Layout
from workbench.models.messages import apply_template, as_chat
from workbench.models.name_map import Conversion, NameMap
from workbench.models.paging import LazyMatrices, Paged, Pager

_SHARD_BYTES = 2_000_000_000


class Model(TensorSource):
    """A transformers `module` or a Step35 graph, with its `tokenizer`.

    Tensors and matrices have their names in the checkpoint.
    `stored_bits` is the bits per weight that savings are counted against; by default the module's.
    Generation ends at the tokenizer's end token, or at any of the ids in `stops`.
    """

    context: int | None  # the most tokens that it reads at once, if its config says
    vocabulary: int

    def __init__(
        self,
        module: Any,
        tokenizer: Any,
        name: str = "model",
        *,
        stored_bits: float | None = None,
        stops: Sequence[int] = (),
        conversion: Conversion | None = None,
    ) -> None:
        is_graph = isinstance(module, Step35)
        self.backend: GraphBackend | TransformersBackend
        self.backend = GraphBackend(module) if is_graph else TransformersBackend(module)
        self.context, self.vocabulary = self.backend.context, self.backend.vocabulary
        self.tokenizer, parameters = tokenizer, self.backend.parameters
        self.stops = stops
        self.conversion = conversion or self.backend.conversion()
        self.names = names = NameMap(self.conversion, parameters, stored_bits)
        super().__init__(name, names.tensors, self.backend.config, names.aliases)
        self.matrices = names.matrices  # by the checkpoint's config, which may wrap the module's
        self._pager: Pager | None = None

    @property
    def module(self) -> Any:
        return self.backend.module

    @property
    def device(self) -> torch.device:
        return torch.device(self.module.device)

    def _read(self, name: str, expert: int | None) -> Tensor:
        parameters = self.backend.parameters
        if own := self.names.parameter_of.get(name):
            tensor = parameters[own].detach()
            tensor = (tensor if expert is None else tensor[expert]).to("cpu", copy=True)
            return tensor if own == name else self.backend.as_stored(own, tensor)
        shape = self.tensors[name].shape
        gathered = torch.empty(shape if expert is None else shape[1:])
        for info in self.matrices.values():
            if info.tensor == name and expert in (None, info.expert):
                slot = (info if expert is None else replace(info, expert=None)).view(gathered)
                for part in self.names.parts[info.name]:
                    rows = part.live.view(parameters[part.live.tensor].detach())[part.at]
                    slot[part.rows] = rows.to(gathered) / part.scale
        return gathered

    def tokenize(self, text: str) -> Tensor:
        """Return the token ids, with no special token added."""
        if not isinstance(text, str):
            raise InputError(f"need one string to tokenize; got {type(text).__name__}")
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

    @property
    def layout(self) -> Layout:
        """Its heads, windows, gates and experts, and its trace points."""
        return self.backend.layout

    @property
    def edits(self) -> Edits:
        return self.backend.edits

    def logits(
        self,
        tokens: Tensor | Sequence[int],
        *,
        trace: Trace | None = None,
        edits: Mapping[str, Editor] | None = None,
    ) -> Tensor:
        """Return the [time, vocabulary] float32 logits of [time] token ids.

        `trace` is filled with the values that it names, and `edits` change values for this run.
        """
        batch = self._as_ids(tokens)[None].to(self.device)
        with self.running():
            return self.checked(self.backend.forward(batch, trace, edits)[0])

    def trace(self, tokens: Tensor | Sequence[int], *keep: str) -> Trace:
        """Run [time] token ids, and return the values that `keep` names, each as a batch of one."""
        batch = self._as_ids(tokens)[None].to(self.device)
        with self.running():
            self.backend.forward(batch, trace := Trace(*keep))
        return trace

    def replace(
        self,
        *,
        edits: Mapping[str, Editor] | None = None,
        inputs: Mapping[str, InputEditor] | None = None,
    ) -> Self:
        """Return a copy with lasting `edits` of trace points, and of the `inputs` of matrices."""
        editors = inputs or {}
        new = {part.live: editors[name] for name in editors for part in self.names.parts[name]}
        return self.with_backend(self.backend.edited(edits or {}).with_inputs(new))

    def checked(self, logits: Tensor) -> Tensor:
        """Return its logits as float32 on the CPU, once they are known to be finite."""
        check_finite(logits := logits.float().cpu(), f"{self.name}: its output")
        return logits

    def _as_ids(self, tokens: Any) -> Tensor:
        wanted = f"{self.name}: takes one row of token ids, as `tokenize` gives"
        try:
            ids = torch.as_tensor(tokens)
        except (TypeError, ValueError, RuntimeError):
            raise InputError(f"{wanted}; got {type(tokens).__name__}") from None
        if ids.ndim != 1 or not len(ids) or ids.is_floating_point():
            raise InputError(f"{wanted}; got {ids.dtype} of shape {tuple(ids.shape)}")
        if len(beyond := ids[(ids < 0) | (ids >= self.vocabulary)]):
            raise InputError(f"{self.name}: has {self.vocabulary:,} tokens, so no id {beyond[0]}")
        return ids.long()

    def generate(self, prompt: str | Sequence[Mapping[str, Any]], tokens: int = 24) -> str:
        """Continue a text or a list of messages, always with the likeliest token."""
        check_count("tokens", tokens)
        if isinstance(prompt, str):
            ids = torch.cat([self.start_tokens, self.tokenize(prompt)])
        else:
            with naming(self.name):
                ids = self.tokenize(
                    apply_template(self.tokenizer, as_chat(prompt), open_ended=True)
                )
        ids = ids.to(self.device)
        if not len(ids) or (self.context and len(ids) + tokens > self.context):
            raise InputError(
                f"the prompt has {len(ids)} tokens; it needs at least one, and room for {tokens} "
                f"more in a context of {self.context}"
            )
        with self.running():
            if self.edits or self.backend.inputs:  # an edit may depend on all tokens so far
                made = ids[:0]
                for _ in progress(range(tokens), "generating"):
                    logits = self.backend.forward(torch.cat([ids, made])[None])
                    made = torch.cat([made, logits[:, -1].argmax(-1)])
            else:
                made = self.backend.greedy(ids[None], tokens, self.tokenizer.eos_token_id)[0]
        stops = {self.tokenizer.eos_token_id, *self.stops}
        end = next((n for n, token in enumerate(made.tolist(), 1) if token in stops), None)
        whole = torch.cat([ids, made[:end]])
        # Decoded together, since some tokenizers drop the space that starts a text.
        return str(self.tokenizer.decode(whole).removeprefix(self.tokenizer.decode(ids)))

    @contextmanager
    def running(self) -> Iterator[None]:
        if self.module.training:
            raise InputError(f"{self.name}: is in training mode; call .eval() on its module")
        with torch.no_grad():
            yield

    def with_matrices(self, matrices: Mapping[str, Tensor], name: str | None = None) -> Self:
        """Return a copy with these [outputs, inputs] matrices, which shares every other tensor."""
        changed: dict[str, Tensor] = {}
        for key, values in matrices.items():
            info, matrix = self.find(key), torch.as_tensor(values)
            if tuple(matrix.shape) != info.shape:
                raise InputError(f"{info.name} has shape {info.shape}, not {tuple(matrix.shape)}")
            check_finite(matrix, f"the new {info.name}")
            for part in self.names.parts[info.name]:
                target = part.live.tensor
                if target not in changed:
                    changed[target] = self.backend.parameters[target].detach().clone()
                rows = matrix.detach()[part.rows].to(changed[target]) * part.scale
                part.live.view(changed[target])[part.at] = rows
        return self._with(self.backend.module_with(changed), name or f"{self.name}, changed")

    def save(self, folder: StrPath, *, dtype: str = "float32") -> Path:
        """Write a checkpoint folder, which opens wherever the original does.

        It holds the weights as they run, at full size. A 16-bit `dtype` rounds them once more.
        """
        stored: Catalog | None = self.conversion.stored
        if isinstance(graph := self.module, Step35):
            stored, name = graph.origin.checkpoint, self.name
            if stored is None or stored.keys:
                raise InputError(f"{name}: a graph saves only if it came from a checkpoint folder")
        if self.edits or self.backend.inputs or self.backend.settings:
            raise InputError(
                f"{self.name}: only its weights can be saved, not its edits or config, nor the "
                "rounding of its activations or cache"
            )
        if isinstance(stored, Checkpoint) and not stored.keys:
            self._save_like(stored, folder, dtype)
        else:
            self._save_module(folder, dtype)
        return as_path(folder)

    def _save_like(self, checkpoint: Checkpoint, folder: StrPath, dtype: str) -> None:
        """Save in a checkpoint's layout, and copy what the model lacks, such as a vision tower."""

        def make(name: str, _: torch.dtype) -> Tensor:
            is_held = name in self.tensors or name in self.aliases
            return (self if is_held else checkpoint).tensor(name)

        tensors = pending_tensors(checkpoint, check_dtype(dtype), make)
        shards = split_by_size(tensors, _SHARD_BYTES)
        write_folder(folder, shards, checkpoint.files_to_pack(), dtype)

    def _save_module(self, folder: StrPath, dtype: str) -> None:
        """Save with transformers' own writer, for a module that came from GGUF or from no file."""
        cast = {n: p.detach().to(check_dtype(dtype)) for n, p in self.module.named_parameters()}
        module: Any = self.backend.module_with(cast)
        needed = sum(tensor.nbytes for tensor in cast.values())
        with atomic_folder(folder, needs_bytes=needed) as staging, transformers_errors(str(folder)):
            module.save_pretrained(staging)
            self.tokenizer.save_pretrained(staging)

    def on(self, device: str | torch.device | None) -> Self:
        """Return this model on a device such as "cuda": a copy, unless it is there already."""
        if device is None or (where := check_device(device)) == self.device:
            return self
        if self._pager:
            return self.paged(replace(self._pager, device=where))
        moved = {name: value.detach().to(where) for name, value in self.module.named_parameters()}
        return self._with(self.backend.module_with(moved).to(where), self.name)

    def with_lazy(self, changed: LazyMatrices, *, rough: bool = False) -> Self:
        """Return a copy with changed matrices, which a paged model makes only as it needs them."""
        held = [name for name in changed if not self._is_paged(name)]
        model = self
        if held or not self._pager:
            model = self.with_matrices({name: changed[name]() for name in held}, self.name)
        if not self._pager:
            return model
        changed = {**self._pager.changed, **changed}
        return model.paged(replace(self._pager, changed=changed, rough=rough))

    def paged(self, pager: Pager) -> Self:
        """Return a copy on the pager's device, which reads its matrices as it needs them."""
        parameters, device = self.backend.parameters, pager.device
        stand_ins = pager.stand_ins(parameters)
        if self._pager:  # a matrix that it holds by now has been changed
            stand_ins = {n: s for n, s in stand_ins.items() if isinstance(parameters[n], Paged)}
        taken = {id(parameters[name]) for name in stand_ins}
        rest = {
            n: p.detach().to(device)
            for n, p in self.module.named_parameters()
            if id(p) not in taken
        }
        assert all(any(p.stride()) or p.numel() < 2 for p in rest.values()), "an empty one is left"
        module = self.backend.module_with(rest | stand_ins).requires_grad_(False)
        for buffer in module.buffers():
            buffer.data = buffer.to(device)
        other = self._with(module, self.name)
        other._pager, other.reads_rows = pager, pager.checkpoint.reads_rows
        return other

    def keep(self, room: int) -> None:
        """If it is paged, drop the matrices that it has read, and keep up to `room` bytes anew."""
        if self._pager:
            self._pager.keep(room)

    def rows(self, name: str, wanted: Tensor) -> Tensor:
        if self._pager and name in self.matrices and self._is_paged(name):
            return self._pager.stored_rows(name, wanted)
        return super().rows(name, wanted)

    def _is_paged(self, matrix: str) -> bool:
        return isinstance(self.backend.parameters[self.names.parts[matrix][0].live.tensor], Paged)

    def with_backend(self, backend: GraphBackend | TransformersBackend) -> Self:
        other = copy.copy(self)
        other.backend = backend
        return other

    def _with(self, module: Any, name: str) -> Self:
        other = self.with_backend(self.backend.of(module))
        other.name = name
        return other
