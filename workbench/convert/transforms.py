"""Rearrangements that stand between a checkpoint's tensors and llama.cpp's."""

from torch import Tensor

from workbench.core.errors import InputError, check_choice, check_count


def alternating_rows(matrix: Tensor, parity: int) -> Tensor:
    """The even (0) or odd (1) rows, where gate and up are stored interleaved."""
    check_choice("parity", parity, (0, 1))
    if matrix.ndim != 2 or len(matrix) % 2 or not matrix.numel():
        raise InputError(f"need a matrix with an even number of rows; got {tuple(matrix.shape)}")
    return matrix[parity::2].clone()


def contiguous_rows(matrix: Tensor, start: int, count: int) -> Tensor:
    """`count` rows from `start`, where gate and up are stored one after the other."""
    check_count("start", start, 0)
    check_count("count", count)
    if not matrix.ndim or not matrix.numel() or start + count > len(matrix):
        raise InputError(
            f"rows {start} to {start + count - 1} are not all in {tuple(matrix.shape)}"
        )
    return matrix[start : start + count].clone()


def negative_exp(values: Tensor) -> Tensor:
    """-exp(x) in float32: Mamba stores the logarithm of its decay rates."""
    return -values.float().exp()


def split_kv_b(
    weight: Tensor, heads: int, key_width: int, value_width: int
) -> tuple[Tensor, Tensor]:
    """`attn_k_b` [heads, latent, key] and `attn_v_b` [heads, value, latent], from kv_b's rows.

    The key half is transposed because llama.cpp applies it to the query, not to the cache.
    """
    for name, size in (("heads", heads), ("key_width", key_width), ("value_width", value_width)):
        check_count(name, size)
    if weight.ndim != 2 or len(weight) != heads * (key_width + value_width):
        raise InputError(
            f"kv_b needs {heads} x ({key_width} + {value_width}) rows; got {tuple(weight.shape)}"
        )
    keys, values = weight.unflatten(0, (heads, -1)).split([key_width, value_width], 1)
    return keys.mT.contiguous(), values.contiguous()
