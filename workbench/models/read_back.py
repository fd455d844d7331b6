"""Run a GGUF of any family as the checkpoint that it was made from, with the file's matrices.

The vectors and the settings stay the checkpoint's, so a file in which they differ is refused.
"""

import math
import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench.checkpoints.checkpoint import Checkpoint, embedding_and_head, with_true_tie
from workbench.checkpoints.matching import match_rows
from workbench.checkpoints.names import kind_of, layer_and_role, unwrapped
from workbench.checkpoints.rows import Rows
from workbench.checkpoints.tensors import expert_name
from workbench.checkpoints.tokenizers import load_tokenizer
from workbench.core.errors import InputError, listed, naming, warn
from workbench.core.memory import Allowance
from workbench.families.plan import GgufPlan, layer_of, model_keys, text_name
from workbench.families.registry import FAMILIES, file_plan, unpacked
from workbench.models.paging import reading_bytes
from workbench.models.transformers_loading import ARCHITECTURES, skeleton

# Each key, and a pattern for its name in a config.
_SETTINGS = {
    "attention.head_count": "num_attention_heads|n_heads?",
    "attention.layer_norm_epsilon": r"\w*norm_eps\w*",
    "attention.layer_norm_rms_epsilon": r"\w*norm_eps\w*",
    "attention.sliding_window": "sliding_window",
    "expert_used_count": "num_experts_per_tok",
    "expert_weights_norm": "norm_topk_prob",
    "expert_weights_scale": "routed_scaling_factor",
    "rope.freq_base": "rope_theta",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "use_parallel_residual": "use_parallel_residual",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "logit_scale": "logit_scale|logits_scaling",
}
# What llama.cpp assumes of a key that is missing.
_DEFAULTS = {"rope.freq_base": 1e4, "rope.scaling.factor": 1, "attention.causal": True}
_LEARNED, _WITHIN_TOWER = ("weight", "bias"), r"(^|\.)(\w+\.\d.*|\w+\.\w+)$"
# Keys that only repeat a shape, or that change no logit.
_SIZES = (
    r"^context|(?<!context)_length|_(size|rank|kernel|kv)$|(block|expert|shared)_count"
    r"|nextn|recurrent_layers"
)


def read_back(file: Checkpoint, original: Checkpoint, allowance: Allowance) -> Checkpoint:
    """Return a GGUF as a `ReadBack` of the original, unless it runs alone a matrix at a time."""
    if not file.is_gguf or file.is_step35 or original.keys or not original.config:
        return file
    architecture = file.keys.get("general.architecture")
    is_known = any(f.from_gguf and f.architecture == architecture for f in FAMILIES.values())
    with suppress(InputError):
        if is_known and load_tokenizer(unpacked(file)) is not None:
            return file
    allowance.require(file.name, reading_bytes(file))
    try:
        with naming(original.name):
            return ReadBack(file, original)
    except InputError:
        if is_known or architecture in ARCHITECTURES:  # another model's file may still run alone
            return file
        raise


class ReadBack(Checkpoint):
    """The `original`'s config and names, over a file's matrices, bytes and tokenizer."""

    def __init__(self, file: Checkpoint, original: Checkpoint) -> None:
        self.files, self._file, self._original, plan = file.files, file, original, GgufPlan("")
        with suppress(InputError):
            plan = file_plan(original.config, {*map(unwrapped, original.tensors)}).checked(original)
        if plan.architecture != file.keys.get("general.architecture"):
            plan = GgufPlan()
        rows = _planned(plan, file, original) or _matched(plan, file, original)
        unchecked = _check_settings(plan, file, original)
        try:
            load_tokenizer(file)
            self.keys = file.keys
        except InputError:
            unchecked.append("its tokenizer")
        if unchecked:
            about = f"{file.name}: is run with the settings of {original.name}"
            warn(f"{about}; not compared with them: {listed(unchecked, 30)}")
        tensors, aliases = dict(original.tensors), dict(original.aliases)
        if "output.weight" in rows and aliases:  # the file may round a tied head in its own way
            alias, tied = aliases.popitem()
            tensors[alias] = replace(tensors[tied], name=alias)
            own = "output.weight" if kind_of(alias) == "head" else "token_embd.weight"
            rows[own] = [replace(run, matrix=alias) for run in rows[own]]
        super().__init__(file.name, tensors, with_true_tie(original.config, tensors), aliases)
        # For each matrix: its runs, each with a tensor of the file and its first value there.
        self._runs: dict[str, list[tuple[Rows, str, int]]] = {}
        nbytes = Counter[str]()
        for name, runs in rows.items():
            start, stored = 0, file.tensors[name]
            for run in runs:
                self._runs.setdefault(run.matrix, []).append((run, name, start))
                info = self.matrices[run.matrix]
                start += (size := len(run.rows) * info.shape[1])
                nbytes[info.tensor] += stored.nbytes * size // math.prod(stored.shape)
        self.tensors = {name: replace(info, nbytes=nbytes[name]) for name, info in tensors.items()}
        del self.matrices  # they are listed again, with these bytes

    @property
    def folder(self) -> Path:
        return self._original.folder

    @property
    def bits_per_weight(self) -> float:
        return self._file.bits_per_weight

    def _read(self, name: str, expert: int | None) -> Tensor:
        tensor = self._original._read(self._original.aliases.get(name, name), expert).float()
        if tensor.ndim == 3:
            slots = {expert_name(name, number): slot for number, slot in enumerate(tensor)}
        else:
            slots = {name if expert is None else expert_name(name, expert): tensor}
        for matrix, slot in slots.items():
            last = None
            for run, stored, start in self._runs.get(matrix, ()):
                target, number = slot.T if self.matrices[matrix].transposed else slot, None
                if first := self._file.matrices.get(expert_name(stored, 0)):
                    number, start = divmod(start, math.prod(first.shape))
                if last != (stored, number):
                    last, values = (stored, number), self._file._read(stored, number).flatten()
                part = values[start : start + len(run.rows) * target.shape[1]].float()
                part = (
                    part.view(-1, len(run.rows)).T
                    if run.transposed
                    else part.view(len(run.rows), -1)
                )
                target[run.rows] = part if run.columns is None else part[:, run.columns.argsort()]
                if run.scale != 1:
                    target[run.rows] /= run.scale
        return tensor


def _planned(plan: GgufPlan, file: Checkpoint, original: Checkpoint) -> dict[str, list[Rows]]:
    """Return the original's rows in each matrix of a file; none if the plan has other tensors."""
    layers = plan.keys.get("block_count", 0)  # any after these are draft layers, which never run
    if plan.shapes != {n: info.shape for n, info in file.tensors.items() if layer_of(n) < layers}:
        return {}
    rows = {name: runs for name in plan.shapes if (runs := plan.rows(name, original))}
    for name in (name for name in plan.shapes if name not in rows):
        wanted = torch.cat([piece.flatten() for piece in plan.pieces(name, original.tensor)])
        if not torch.allclose(file.tensor(name).flatten().float(), wanted.float(), 1e-3, 1e-7):
            raise InputError(f"{name} of {file.name} has other values, so that is another model")
    return rows


def _matched(plan: GgufPlan, file: Checkpoint, original: Checkpoint) -> dict[str, list[Rows]]:
    """Find the original's rows by value, and refuse a file that lacks a part of the text model."""
    rows, vectors = match_rows(original, file, exact=False)
    held = {name: torch.zeros(info.shape[0]).bool() for name, info in original.matrices.items()}
    for run in (run for runs in rows.values() for run in runs):
        # The converter may leave out the embeddings that pad the vocabulary.
        held[run.matrix][... if original.matrices[run.matrix].is_of_tokens else run.rows] = True
    lacking, ends = [n for n in held if not held[n].all()], embedding_and_head(original.tensors)
    lacking += [n for n, t in original.tensors.items() if not t.shape[1:] and n.endswith(_LEARNED)]
    towers = {
        re.sub(_WITHIN_TOWER, "", name) for name in held if held[name].any() and name not in ends
    }
    layers = original.size("num_hidden_layers") or math.inf
    for name in (n for n in lacking if n not in vectors and not plan.ignores(text_name(n))):
        is_text = re.sub(_WITHIN_TOWER, "", name) in towers
        if name in ends or (is_text and (layer_and_role(name)[0] or 0) < layers):
            raise InputError(f"its {name} is not in {file.name}")
    return rows


def _check_settings(plan: GgufPlan, file: Checkpoint, original: Checkpoint) -> list[str]:
    """Refuse a file whose keys differ from the config. List those that cannot be compared."""
    config = skeleton(original.name, original.config).config.get_text_config().to_dict()
    rope, keys = config.get("rope_parameters") or {}, model_keys(file).values
    config |= (rope := rope.get("full_attention", rope))
    wanted: dict[str, Any] = {"rope.scaling.factor": 1, "attention.causal": True}
    for key, pattern in _SETTINGS.items():
        for name in (n for n in config if re.fullmatch(pattern, n) and config[n] is not None):
            wanted[key] = config[name]
    if (kind := rope.get("rope_type")) and (heads := wanted.get("attention.head_count")):
        head = config.get("head_dim") or file.size("hidden_size") // heads
        wanted["rope.dimension_count"] = int(head * (config.get("partial_rotary_factor") or 1))
    if kind in ("linear", "yarn"):
        wanted |= {"rope.scaling.type": kind, "rope.scaling.factor": rope["factor"]}
    wanted = {"rope.scaling.type": keys.get("rope.scaling.type")} | wanted | plan.keys
    for key, value in (_DEFAULTS | dict(keys)).items():
        if key in wanted and not re.search(_SIZES, key) and not _agree(value, wanted[key]):
            raise InputError(f"its config gives {key} = {wanted[key]}, but {file.name} has {value}")
    # The converter leaves out a key that is 0, or that is as llama.cpp assumes.
    lone = {
        key
        for key in plan.keys.keys() - keys - {*_DEFAULTS, "rope.dimension_count"}
        if plan.keys[key]
    }
    lone |= keys.keys() - wanted.keys()
    lone |= {name for name in file.tensors if name.startswith("rope_") and name not in plan.shapes}
    return sorted(key for key in lone if not re.search(_SIZES, key))


def _agree(first: Any, second: Any) -> bool:
    with suppress(TypeError, ValueError):
        return np.allclose(first, second, atol=0)
    return bool(first == second)
