"""Winning back some of what compression lost, with a low-rank adapter stored in the same file."""

import math
import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional

from workbench.checkpoints import wbk
from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.open import open_checkpoint
from workbench.checkpoints.wbk_layout import Piece, assemble
from workbench.core import display
from workbench.core.errors import InputError, check_count, warn
from workbench.core.files import StrPath, as_path, check_output
from workbench.core.progress import progress
from workbench.models.comparable import check_comparable
from workbench.models.load import ModelSource, load_model
from workbench.models.model import Model
from workbench.models.products import Products
from workbench.models.scorer import Scorer
from workbench.models.texts import Texts, as_texts, default_texts
from workbench.models.windows import TokenWindow, window_length
from workbench.weights import genesis
from workbench.weights.calibration.windows import draw
from workbench.weights.quantize.steps import Rounder
from workbench.weights.svd import factorize
from workbench.weights.wbk import packed_files

Adapter = tuple[Tensor, Tensor]  # [outputs, rank] and [inputs, rank]

_LEFT_RATE, _RIGHT_RATE = 2e-3, 3e-2
_HELD_BACK = 4
_SHOWN = ("perplexity", "kl", "top1_agreement")
_FACTOR_COARSENESS = -2.0  # about five bits


@dataclass(frozen=True, eq=False, repr=False)
class Healed(display.Result):
    """The new file, and a `table` of sizes and scores before and after.

    The first scores are on held-back windows of the training text. The last four columns are the
    KL, or with no teacher the perplexity, on each default evaluation text.
    """

    path: Path
    table: pd.DataFrame

    def _parts(self) -> list[display.Part]:
        return [self.table]


def heal(
    path: StrPath,
    out: StrPath,
    *,
    teacher: ModelSource | None = None,
    text: Texts | None = None,
    base: StrPath | Checkpoint | None = None,
    rank: int = 2,
    steps: int = 100,
    device: str | torch.device | None = None,
) -> Healed:
    """Train a LoRA adapter on a .wbk or .genesis file, and write both to `out`.

    It learns the `teacher`'s predictions on the text or, with no teacher, your own `text` itself.
    A .genesis file needs a `base`, which is the teacher unless given.
    """
    check_count("rank", rank)
    check_count("steps", steps)
    texts, is_genesis = as_texts(text, "calibration"), as_path(path).suffix.lower() == ".genesis"
    if Path(out).suffix.lower() != Path(path).suffix.lower():
        raise InputError(f"{out}: must end in {Path(path).suffix}, like the file that it heals")
    named = [source for source in (teacher, base) if isinstance(source, str | os.PathLike)]
    files = [
        f for source in (teacher, base) if isinstance(source, Checkpoint) for f in source.files
    ]
    check_output(out, path, *named, *files, *(item.path for item in texts))
    if is_genesis:
        base = base or (teacher if isinstance(teacher, str | Path | Checkpoint) else None)
        if base is None:
            raise InputError(f"{path}: is not a whole model; give its base")
    elif base is not None:
        raise InputError(f"{path}: is a whole model, and takes no base")
    if teacher is None and text is None:
        # Learning the default texts lowers perplexity on them, and raises it on real text.
        raise InputError(f"{path}: give the original model as the teacher, or a text to learn")
    with tempfile.TemporaryDirectory() as scratch:

        def opened(file: StrPath, label: str) -> Checkpoint:
            if not is_genesis:
                return wbk.read(file)
            return open_checkpoint(genesis.restore(file, Path(scratch, label), base=base).folder)

        stored = opened(path, "before")
        student = load_model(stored).on(device)
        guide = None if teacher is None else load_model(teacher).on(device)
        if guide:
            check_comparable(student, guide, texts)
        length = window_length(student, None)
        count = steps + _HELD_BACK  # of each text of the caller's, or of the default ones together
        drawn = draw(student, texts, length, count * length if text is None else None, each=count)
        windows = [TokenWindow(ids, 1) for _, ids in drawn.windows if len(ids) > 1]
        if len(windows) < 2:
            raise InputError(f"{texts[0].name}: too short: healing needs two windows of {length}")
        generator = torch.Generator().manual_seed(0)
        windows = [windows[i] for i in torch.randperm(len(windows), generator=generator)]
        held_back = min(_HELD_BACK, max(1, len(windows) // 5))
        names = genesis.read(path).entries if is_genesis else _rounded(wbk.read(path))
        chosen = [name for name in stored.select() if name in names and name in student.matrices]
        if not chosen:
            raise InputError(f"{path}: holds no attention or feed-forward matrix to heal")
        adapters = _train(student, guide, chosen, windows[held_back:], rank, steps, generator)
        scorer = Scorer(windows[:held_back]).against(guide, keep=True)
        others = {t.name: Scorer.quick(student, t).against(guide) for t in default_texts()}
        score = "kl" if guide else "perplexity"

        def row(label: str, file: StrPath, model: Model) -> dict[str, object]:
            kept = {k: v for k, v in scorer.score(model).items() if k in _SHOWN}
            kept |= {f"{score}_{name}": each.score(model)[score] for name, each in others.items()}
            return {"healing": label, "bytes": as_path(file).stat().st_size, **kept}

        rows = [row("before", path, student)]
        (_write_genesis if is_genesis else _write_wbk)(path, out, stored, adapters)
        healed = load_model(opened(out, "after")).on(device)
        rows.append(row("after", out, healed))
    table = pd.DataFrame(rows)
    if table[score][1] >= table[score][0]:
        warn(f"{out}: healing did not help on held-back text; keep the original")
    return Healed(as_path(out), table)


def _rounded(file: wbk.WbkFile) -> list[str]:
    return [n for n, info in file.matrices.items() if file.entries[info.tensor].coding != "exact"]


def _train(
    student: Model,
    guide: Model | None,
    names: Sequence[str],
    windows: Sequence[TokenWindow],
    rank: int,
    steps: int,
    generator: torch.Generator,
) -> dict[str, Adapter]:
    device, lefts, rights, scales = student.device, {}, {}, {}
    for name in names:
        outputs, inputs = student.matrices[name].shape
        width = min(rank, outputs, inputs)
        # In units of the matrix's own weights, so that one learning rate suits every model.
        scales[name] = float(student.matrix(name).square().mean().sqrt()) / math.sqrt(width)
        lefts[name] = torch.zeros(outputs, width, device=device, requires_grad=True)
        rights[name] = torch.randn(inputs, width, generator=generator).to(device).requires_grad_()

    def adapted(live: str, rows: Tensor, output: Tensor) -> Tensor:
        for part in student.names.parts_in[live]:
            if part.matrix in lefts:
                left = lefts[part.matrix][part.rows] * (scales[part.matrix] * part.scale)
                output = output.index_add(
                    -1, part.at.to(device), rows @ rights[part.matrix] @ left.T
                )
        return output

    rates = ((lefts, _LEFT_RATE), (rights, _RIGHT_RATE))
    adam = torch.optim.Adam([{"params": list(side.values()), "lr": lr} for side, lr in rates])
    schedule = torch.optim.lr_scheduler.LambdaLR(adam, lambda n: min((n + 1) / 10, 1 - n / steps))
    for step in progress(range(steps), "healing"):
        tokens = windows[step % len(windows)].tokens
        shared = min(student.vocabulary, guide.vocabulary) if guide else None
        wanted = guide.logits(tokens)[:-1, :shared].softmax(-1) if guide else tokens[1:]
        with student.running(), torch.enable_grad():
            live = student.names.live_matrices(names).values()
            with Products(student.backend.parameters, live, adapted):
                logits = student.backend.forward(tokens[None].to(device))[0, :-1, :shared]
            loss = functional.cross_entropy(logits, wanted.to(device))
        adam.zero_grad()
        loss.backward(inputs=[*lefts.values(), *rights.values()])
        adam.step()
        schedule.step()
    return {n: (lefts[n].detach().cpu() * scales[n], rights[n].detach().cpu()) for n in names}


def _write_wbk(
    path: StrPath, out: StrPath, stored: Checkpoint, adapters: Mapping[str, Adapter]
) -> None:
    file = wbk.read(path)
    pieces = file.pieces()
    for name, sides in adapters.items():
        info = stored.matrices[name]
        if sides[0].any():  # an idle expert has learnt nothing
            old = pieces[info.tensor][info.expert or 0]
            coded = [Rounder.data_free(side).encode(side, _FACTOR_COARSENESS) for side in sides]
            new = Piece((*old.parts, *coded), (*old.ranks, sides[0].shape[1]))
            pieces[info.tensor][info.expert or 0] = new
    settings, capsule = packed_files(file, ())
    wbk.write(out, assemble(replace(file.manifest, configs=settings, tokenizer=capsule), pieces))


def _write_genesis(
    path: StrPath, out: StrPath, stored: Checkpoint, adapters: Mapping[str, Adapter]
) -> None:
    """The adapter becomes the record's residual block, or joins the one that is there."""

    def healed(record: genesis.Record) -> genesis.Record:
        if record.name not in adapters:
            return record
        left, right = adapters[record.name]
        if stored.matrices[record.name].transposed:
            left, right = right, left
        if record.residual:
            u, v = record.residual.scaled()
            left, right = torch.cat([u, left], 1), torch.cat([v, right], 1)
        factors = factorize(left @ right.T, left.shape[1], fast=True)
        return genesis.Record(record.name, record.main, genesis.Block.of(factors))

    file = genesis.read(path)
    genesis.write(out, file.header, map(healed, file))
