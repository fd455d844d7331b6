"""x·Wᵀ, by the faster of PyTorch's two CPU libraries."""

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import has_torch_function

# The default library leaves AVX-512 unused on AMD's processors, where oneDNN is twice as fast.
_CPU = torch.cpu.get_capabilities()
_ONEDNN_WINS = (
    torch.backends.mkldnn.is_available()
    and "AMD" in _CPU.get("cpu_name", "")
    and _CPU.get("avx512_f", False)
)
# oneDNN compiles a kernel for each new shape, which only a large product repays.
_LEAST_ROWS, _LEAST_MULTIPLICATIONS = 64, 1 << 25


def linear(x: Tensor, weight: Tensor) -> Tensor:
    rows = x.shape[:-1].numel()
    if (
        _ONEDNN_WINS
        and rows >= _LEAST_ROWS
        and rows * weight.numel() >= _LEAST_MULTIPLICATIONS
        and (weight.is_cpu and weight.dtype == torch.float32 and weight.is_contiguous())
        # Gradients, autocasting and calibration know only the usual call.
        and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
        and not has_torch_function((x, weight))
    ):
        product: Tensor = torch.ops.mkldnn._linear_pointwise(
            x.contiguous(), weight, None, "none", [], ""
        )
        return product
    return functional.linear(x, weight)
