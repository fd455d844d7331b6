"""Load the Step35 graph, its config or one of its layers, from a hub id, a folder or a GGUF."""

import math
from pathlib import Path

import torch
from torch import Tensor

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.open import open_checkpoint, open_shards
from workbench.checkpoints.tensors import check_device
from workbench.core import memory
from workbench.core.errors import InputError, check_choice, check_count, naming
from workbench.core.files import StrPath, read_json_object
from workbench.core.hub import INDEX, display_name, locate, read_index, sample_model
from workbench.core.progress import progress
from workbench.families.plan import GgufPlan
from workbench.families.registry import graph_plan, hub_plan, unpacked
from workbench.graph.config import Config, Shapes
from workbench.graph.language_model import Origin
from workbench.graph.step35 import Block, Step35

GraphSource = StrPath | Checkpoint
Device = str | torch.device

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float64": torch.float64}


def load(
    source: GraphSource | None = None,
    *,
    device: Device = "cpu",
    dtype: str | torch.dtype = "float32",
    context: int | None = None,
) -> Step35:
    """Load a Step35, Llama or GraniteMoE checkpoint on the graph; by default the bundled model.

    `context` matters only with longrope, where it picks the factors as llama.cpp's `-c` does.
    """
    source, cast = sample_model() if source is None else source, _dtype(dtype)
    # Before any weight is downloaded.
    _check_memory(_name(source), load_config(source, context=context).shapes(), cast, device)
    return build(unpacked(open_checkpoint(source)), context, cast, device)


def build(
    checkpoint: Checkpoint,
    context: int | None,
    dtype: torch.dtype,
    device: Device,
    *,
    lazy: bool = False,
) -> Step35:
    """Build the graph. If `lazy`, matrices are left as zeros that take no memory."""
    with naming(checkpoint.name):
        config, plan = graph_plan(checkpoint, context)
        plan = plan.checked(checkpoint)
        graph = Step35(config, _read(checkpoint, plan, dtype, device, lazy=lazy))
    graph.origin = Origin(checkpoint, graph.config, plan.transforms)
    return graph


def load_config(source: GraphSource | None = None, *, context: int | None = None) -> Config:
    """Return the model's shape and parameter counts. Reads and downloads no weights."""
    return _survey(sample_model() if source is None else source, context)[0]


def load_layer(
    source: GraphSource,
    layer: int,
    *,
    device: Device = "cpu",
    dtype: str | torch.dtype = "float32",
    context: int | None = None,
) -> Block:
    """Load one layer of a model of any size. Only the shards that hold it need be there."""
    (config, plan, shard_of), name, cast = _survey(source, context), _name(source), _dtype(dtype)
    with naming(name):
        shapes = config.layer_shapes(layer)
    _check_memory(f"{name}: layer {layer}", shapes, cast, device)
    transforms = {name: plan.transforms[name] for name in shapes if name in plan.transforms}
    plan = GgufPlan(ignores=lambda name: True, shapes=shapes, transforms=transforms)
    needed = {tensor: shard_of[tensor] for tensor, _ in plan.stored_shapes() if tensor in shard_of}
    if needed and not isinstance(source, Checkpoint):
        source = open_shards(name, locate(source, sorted(set(needed.values()))), needed)
    with naming(name):
        checkpoint = unpacked(open_checkpoint(source))
        return Block(config, layer, _read(checkpoint, plan.checked(checkpoint), cast, device))


def _name(source: GraphSource) -> str:
    return source.name if isinstance(source, Checkpoint) else display_name(source)


def _survey(source: GraphSource, context: int | None) -> tuple[Config, GgufPlan, dict[str, str]]:
    """Return the config, the plan and each tensor's shard, without opening any shard."""
    if context is not None:
        check_count("context", context)
    if not isinstance(source, Checkpoint):
        folder: Path = locate(source, ["config.json", INDEX])
        if folder.is_dir() and not (folder / "model.safetensors").exists():
            shard_of = read_index(folder) if (folder / INDEX).exists() else {}
            config = read_json_object(folder / "config.json")
            with naming(_name(source)):
                return *hub_plan(config, shard_of or None), shard_of
    checkpoint = unpacked(open_checkpoint(source))
    with naming(checkpoint.name):
        return *graph_plan(checkpoint, context), {}


def _dtype(dtype: str | torch.dtype) -> torch.dtype:
    name = str(dtype).removeprefix("torch.")
    check_choice("dtype", name, DTYPES)
    return DTYPES[name]


def _check_memory(what: str, shapes: Shapes, dtype: torch.dtype, device: Device) -> None:
    where = check_device(device)
    on_gpu = where.type == "cuda"
    free = torch.cuda.mem_get_info(where)[0] if on_gpu else memory.free()
    parameters = sum(map(math.prod, shapes.values()))
    if parameters * dtype.itemsize > free:
        raise InputError(
            f"{what}: its {parameters:,} parameters need {parameters * dtype.itemsize / 1e9:,.1f} "
            f"GB as {str(dtype).removeprefix('torch.')}, and {free / 1e9:,.1f} GB is free; "
            "step35.load_config and step35.load_layer open parts of it"
        )


def _read(
    checkpoint: Checkpoint, plan: GgufPlan, dtype: torch.dtype, device: Device, lazy: bool = False
) -> dict[str, Tensor]:
    # Norms and routers stay precise: rounding them would change the choice of experts.
    precise = torch.promote_types(dtype, torch.float32)
    tensors = {n: torch.zeros(()).expand(s) for n, s in plan.shapes.items() if lazy and len(s) > 1}
    for name in progress([name for name in plan.shapes if name not in tensors], "loading"):
        (tensor,) = plan.pieces(name, checkpoint.tensor)
        keep_precise = tensor.ndim == 1 or "ffn_gate_inp" in name
        tensors[name] = tensor.to(device, precise if keep_precise else dtype).contiguous()
    return tensors
