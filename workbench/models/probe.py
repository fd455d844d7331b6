"""The memory that a computation takes, found by running it without its arithmetic.

Each operation is asked only for the shapes of its outputs, and gets zeros whose pages are never
touched. So a model's own code shows what it holds at once, whatever its family and however long the
window, in little time and memory.
"""

import mmap
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from workbench.models.model import Model

_FRAGMENTATION = 1.25  # what the allocator holds, over what is in use


def for_probing(model: Model) -> Model:
    """Return a copy of a model, so that neither its caches nor its hooks see false values."""
    copy = model.with_lazy({})
    for module in copy.module.modules():
        module._forward_pre_hooks, module._forward_hooks = OrderedDict(), OrderedDict()
    return copy


def peak_bytes(work: Callable[[], object]) -> int:
    """Return the most memory that `work` would take. The values that it sees are wrong."""
    with (probe := _Probe()):
        work()
    return round(_FRAGMENTATION * probe.peak)


class _Probe(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.held = self.peak = 0
        self._known: dict[str, Any] = {}  # layers repeat, and asking for shapes is slow

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        is_view = func.is_view or torch.Tag.inplace_view in func.tags or "_view" in func.name()
        shapes = None if is_view else self._shapes(func, args, kwargs)
        outputs = [each for each in tree_leaves(shapes) if isinstance(each, Tensor)]
        # Ids, masks and a router's choices steer the computation, so they are worked out.
        if not outputs or not all(each.is_floating_point() for each in outputs):
            return func(*args, **kwargs)
        if func._schema.is_mutable:
            return kwargs.get("out", args[0])
        device = kwargs.get("device") or (tensors[0].device if tensors else "cpu")
        return tree_map_only(Tensor, lambda like: self._zeros(like, device), shapes)

    def _zeros(self, like: Tensor, device: Any) -> Tensor:
        nbytes = like.untyped_storage().nbytes()
        if nbytes and torch.device(device).type == "cpu":
            flat = torch.frombuffer(
                mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY), dtype=like.dtype
            )
        else:
            flat = torch.zeros(nbytes // like.itemsize, dtype=like.dtype, device=device)
        self._count(nbytes)
        weakref.finalize(flat.untyped_storage(), self._count, -nbytes)
        return flat.new_empty(0).set_(flat.untyped_storage(), 0, like.shape, like.stride())

    def _count(self, nbytes: int) -> None:
        self.held += nbytes
        self.peak = max(self.peak, self.held)

    def _shapes(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Return an operation's outputs as meta tensors; None if their shapes depend on values."""

        def layout(tensor: Tensor) -> tuple[Any, ...]:
            return tensor.shape, tensor.stride(), tensor.dtype

        def meta(like: Tensor) -> Tensor:
            return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="meta")

        if (key := repr((func, tree_map_only(Tensor, layout, (args, kwargs))))) not in self._known:
            args, kwargs = tree_map_only(Tensor, meta, (args, kwargs))
            try:
                self._known[key] = func(
                    *args, **kwargs | {k: "meta" for k in kwargs if k == "device"}
                )
            except (NotImplementedError, RuntimeError):
                self._known[key] = None
        return self._known[key]
