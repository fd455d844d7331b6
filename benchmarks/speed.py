"""Time sweeps, factoring and redraws against torch.linalg.svd, on real matrices in one run."""

import argparse
import io

import pandas as pd
import torch
from matplotlib.figure import Figure
from record import race, save

from workbench import models, weights, widgets


def svd(weight: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return torch.linalg.svd(weight, full_matrices=False)


def sweeps(weight: torch.Tensor) -> list[dict[str, object]]:
    return [
        {"task": f"32-rank sweep of 3072 x 768, {bits}-bit factors", "target": 1.0}
        | race(
            lambda b=bits: weights.rank_sweep(weights.Matrix(weight), bits=b), lambda: svd(weight)
        )
        for bits in (16, 4)
    ]


def factoring(name: str, weight: torch.Tensor, rank: int = 128) -> dict[str, object]:
    exact = weight.double()
    error = (exact - weights.factorize(weight, rank, fast=True).product()).norm()
    optimum = torch.linalg.svdvals(exact)[rank:].norm()
    times = race(lambda: weights.factorize(weight, rank, fast=True), lambda: svd(weight))
    excess = {"error_above_optimum_percent": 100 * float(error / optimum - 1)}
    return {"task": f"rank 128 of 8192 x 2048, {name}", "target": 0.1} | times | excess


def redraw(weight: torch.Tensor, rank: int) -> dict[str, object]:
    explorer = widgets.MatrixExplorer(weights.Matrix(weight), rank=rank)

    def move() -> None:
        explorer.controls["rank"].value ^= 1

    def afresh() -> None:
        """What one would write without the package: a plain figure, and no bytes encoded."""
        u, values, vh = svd(weight)
        rebuilt = (u[:, :rank] * values[:rank]) @ vh[:rank]
        figure = Figure(figsize=(10, 5.2))
        curve, before, after = figure.subplots(1, 3)
        curve.semilogy(values)
        curve.set_title(f"error {(weight - rebuilt).norm() / weight.norm():.3f}")
        before.imshow(weight[:24, :24])
        after.imshow(rebuilt[:24, :24])
        figure.savefig(io.BytesIO(), format="png", dpi=100)

    return {"task": f"redraw of 3072 x 768 at rank {rank}", "target": 0.25} | race(move, afresh)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    small = models.open_checkpoint("openai-community/gpt2").matrix("h.6.mlp.c_fc")
    large = models.open_checkpoint("HuggingFaceTB/SmolLM2-1.7B").matrix("layers.12.mlp.up_proj")
    noise = torch.randn(8192, 2048, generator=torch.Generator().manual_seed(0))
    rows = [
        *sweeps(small),
        factoring("SmolLM2-1.7B", large),
        factoring("Gaussian noise", noise),
        *(redraw(small, rank) for rank in (64, 192, 766)),
    ]
    save(pd.DataFrame(rows), "speed")
