"""What a page says about a model by itself: its bytes, its sizes and its fragile matrices."""

import math
import re
import shlex
import tempfile
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from workbench import convert, plots
from workbench.checkpoints.wbk import weight_count
from workbench.core import display, paper
from workbench.core.errors import InputError
from workbench.core.hub import public_name, sample_model
from workbench.explain import figures
from workbench.explain.files import FileReport
from workbench.explain.harm import Harm, by_role, require_memory
from workbench.explain.section import Section, megabytes, verbatim
from workbench.models.texts import default_texts
from workbench.study.study import Study
from workbench.weights import wbk
from workbench.weights.codecs.gptq import Gptq
from workbench.weights.codecs.rounding import Rounding
from workbench.weights.lab.coded import MatrixCoder
from workbench.weights.lab.costs import Costs
from workbench.weights.lab.measure import model_bytes
from workbench.weights.lab.predict import prediction

GOOD_KL = 0.03  # about what llama.cpp's popular Q4_K_M gives
_NEAR = 1.5  # a file whose KL is within this factor of the aim will do
_LEAST_BITS, _MOST_BITS = 2.5, 8.5
_SHORTLIST, _EXPLAINED, _NOTABLE = 8, 3, 2


@dataclass(frozen=True, eq=False)
class _Trial:
    """A file of at most `size` that was written and scored, and a `curve` through its mean KL."""

    suffix: str
    size: str
    scores: pd.DataFrame
    method: str
    curve: pd.DataFrame


class ModelReport:
    """Explains the study's model. Each method gives a `Section`."""

    SECTIONS = (
        ("good_file", "A good file"),
        ("sizes", "The KL to expect at each size"),
        ("bytes_by_role", "Where its bytes are"),
        ("fragile_parts", "Its fragile parts, and why"),
    )

    def __init__(self, study: Study) -> None:
        self.study, self._name = study, public_name(study.source.name)
        self._weights = weight_count(study.source)
        coding = MatrixCoder(study).memory([(name, Gptq(4)) for name in study.source.matrices])
        require_memory(study, max(coding, study.calibrating_bytes))

    def bytes_by_role(self) -> Section:
        """Sum the stored bytes for each role."""
        source, whole = self.study.source, model_bytes(self.study)
        sums = {
            role: (len(names), sum(source.matrices[name].nbytes for name in names))
            for role, names in by_role(source).items()
        }
        table = pd.DataFrame.from_dict(sums, "index", columns=["matrices", "bytes"])
        table = table.sort_values("bytes", ascending=False).rename_axis("role").reset_index()
        table.loc[len(table)] = "norms, biases and the rest", 0, whole - table["bytes"].sum()
        table["share"] = table["bytes"] / whole
        of_tokens = sum(info.nbytes for info in source.matrices.values() if info.is_of_tokens)
        words = (
            f"It has {self._weights:,} weights in {megabytes(whole)}, which is "
            f"{8 * whole / self._weights:.3g} bits each. The largest role is {table['role'][0]}, "
            f"with {table['share'][0]:.0%}. Embeddings and the head take {of_tokens / whole:.0%}."
        )
        shown = table.assign(
            bytes=table["bytes"].map("{:,}".format), share=table["share"].map("{:.1%}".format)
        )
        return Section(table, [words, shown])

    @cached_property
    def _format(self) -> tuple[Any, str]:
        """The encoder of the format to advise, and why that is not GGUF."""
        try:
            return convert.Encoder(self.study), ""
        except InputError as error:
            reason = str(error).removeprefix(f"{self.study.source.name}: ").partition("; ")[0]
        if not self.study.files or self.study.source is self.study.model:
            return None, "No file can be written from a GGUF or a loaded model; give its checkpoint"
        return wbk.Encoder(self.study), f"It is not a GGUF, since {reason}"

    @cached_property
    def _trial(self) -> _Trial:
        """Write and score a file near `GOOD_KL`; and one more, if the first was far off."""
        encoder, most = self._format[0], _MOST_BITS * self._weights / 8
        if is_gguf := isinstance(encoder, convert.Encoder):
            encoder.needs(self.study.folder / "trial.gguf", size=encoder.smallest)
            curve = encoder.candidates.frontier().query("kl > 0")
            curve = curve[curve["bytes"] <= max(most, curve["bytes"].min())]
        else:  # each bit quarters a .wbk's KL
            bits = np.arange(_LEAST_BITS, _MOST_BITS, 0.05)
            kl = GOOD_KL * 4 ** (wbk.DEFAULT_BITS - bits)
            curve = pd.DataFrame({"bytes": bits * self._weights / 8, "kl": kl})
        suffix, tried = ".gguf" if is_gguf else ".wbk", ""
        for _ in range(2):
            nbytes = np.interp(-math.log(GOOD_KL), -np.log(curve["kl"]), curve["bytes"])
            unit = 10 ** (math.floor(math.log10(nbytes)) - 2)
            if (size := f"{math.ceil(nbytes / unit) * unit / 1e6:g}MB") == tried:
                break
            with tempfile.TemporaryDirectory(prefix=".", dir=self.study.folder) as scratch:
                path = Path(scratch, f"trial{suffix}")
                with warnings.catch_warnings(action="ignore"):  # of a file that nobody will see
                    encoder.write(path, size=size, **{"score": False} if is_gguf else {})
                scores = (report := FileReport(self.study, [path])).scores().table
            tried, measured = size, scores["kl"].mean()
            curve = curve.assign(kl=curve["kl"] * measured / _kl_at(curve, scores["bytes"][0]))
            if GOOD_KL / _NEAR <= measured <= GOOD_KL * _NEAR:
                break
        return _Trial(suffix, tried, scores.drop(columns="file"), report.method, curve)

    def good_file(self) -> Section:
        """Give the command for a file near a KL of 0.03, with what that very file scored."""
        encoder, reason = self._format
        if not encoder:
            return Section(pd.DataFrame(), [f"{reason}."])
        trial, given = self._trial, self.study.source.name
        scores, nbytes = trial.scores, int(trial.scores["bytes"][0])
        model = sample_model().name if self.study.source.folder == sample_model() else self._name
        out = re.sub(r"[^\w.-]+", "-", model.rpartition("/")[2]).strip("-") + "-small"
        ends = scores.sort_values("kl").iloc[[0, -1]].to_dict("records")
        spread = " to ".join(f"{row['kl']:.2g} on {row['text']}" for row in ends)
        command = ["workbench", "compress", model, out + trial.suffix, "--size", trial.size]
        is_usual = self.study.texts == default_texts("calibration")
        lines: list[display.Part] = [
            f"This command writes a file of {megabytes(nbytes)}, which is "
            f"{nbytes / model_bytes(self.study):.0%} of the original. Its KL from the original is "
            f"{scores['kl'].mean():.2g} nats per token{f' (from {spread})' * (len(scores) > 1)}, "
            f"where the aim was {GOOD_KL}. It keeps the original's top token "
            f"{scores['top1_agreement'].mean():.0%} of the time.",
            verbatim(shlex.join(command)),
            f"Put the model's path in place of {model}." * (model != given),
            "Add the study's own texts with --calibration." * (not is_usual),
            f"{reason}. A .wbk must be decoded before it runs." * bool(reason),
        ]
        return Section(scores, lines)

    def sizes(self) -> Section:
        """Give the predicted KL at each size, scaled to pass through the file that was measured."""
        if not self._format[0]:
            return self.good_file()
        curve, trial = self._trial.curve, self._trial
        least, most = (8 * curve["bytes"].agg(end) / self._weights for end in ("min", "max"))
        bits = np.unique([least, *np.arange(math.ceil(2 * least) / 2, most, 0.5)])
        table = pd.DataFrame({"bits_per_weight": bits, "mb": bits * self._weights / 8e6})
        table["kl"] = [float(f"{_kl_at(curve, 1e6 * mb):.2g}") for mb in table["mb"]]
        words = (
            f"A {trial.suffix} file of {megabytes(1e6 * table['mb'][0])} should have a KL of about "
            f"{table['kl'][0]:.2g}. The line estimates the mean over the texts. It is scaled to "
            f"pass through one file of {megabytes(trial.scores['bytes'][0])}, which was scored."
        )
        columns = {"bits_per_weight": "bits per weight", "mb": "MB", "kl": "expected KL"}
        drawn = figures.sizes(curve, trial.scores, GOOD_KL)
        return Section(table, [words, drawn, paper.table(table, columns), trial.method])

    def fragile_parts(self) -> Section:
        """Find the matrices that 4-bit rounding harms most, and split each one's harm by cause.

        The estimate is `sensitivity` times squared `error`, and `gain` is the inputs' factor in the
        first. All three are given over the median matrix's.
        """
        study, codec = self.study, Rounding(4)
        costs, coder, harm = Costs(study, corrected=0), MatrixCoder(study), Harm(study)
        known = {n: each for n, each in costs.importances.items() if each.kl and each.tokens}
        codecs = {n: codec for n in known if study.source.matrices[n].kind != "router"}
        predicted, found = prediction(costs, codecs, "").table, costs.of(codecs)
        factors = pd.DataFrame([known[name] for name in codecs], list(codecs))
        factors = pd.DataFrame(
            {
                "sensitivity": factors["noise_kl"],
                "gain": factors["noise_kl"] / factors["kl"],
                "error": [found[name].kl for name in codecs] / factors["noise_kl"],
            }
        )
        shares = predicted.set_index("matrix")["kl"] / predicted["kl"].sum()
        names = shares[list(codecs)].nlargest(_SHORTLIST).index
        table = harm.table(coder.lazily(codecs), coder.digest(codec), {n: [n] for n in names})
        table["estimate"] = [costs.routing.whole(found[n].kl * (shares.index == n)) for n in names]
        table["routing"] = 1 - np.array([found[n].kl for n in names]) / table["estimate"]
        table = table.join(factors / factors.median()).sort_values("kl", ascending=False)
        table = table.rename_axis("matrix").reset_index()
        lines = [self._why(row) for row in table.head(_EXPLAINED).to_dict("records")]
        words = (
            f"With {len(codecs):,} matrices rounded to 4 bits, these {len(names)} would do an "
            f"estimated {shares[names].sum():.0%} of the harm. Each was then rounded alone, and "
            f"measured on {harm.protocol}. The last three columns are estimates, as multiples of "
            "the median matrix's."
        )
        columns = {"matrix": "matrix", "kl": "measured KL", "estimate": "estimated KL"}
        columns |= {"sensitivity": "sensitivity", "gain": "gain from inputs"}
        columns["error"] = "squared rounding error"
        title = "Where the harm lies when all is rounded to 4 bits"
        ax = plots.recipe_map(predicted, "kl", ax=figures.axes(title))
        return Section(table, [*lines, words, paper.table(table, columns), figures.figure_of(ax)])

    def _why(self, row: Mapping[Any, Any]) -> str:
        causes = []
        if row["sensitivity"] >= _NOTABLE:
            cause = "the predictions lean on its outputs"
            if row["gain"] >= _NOTABLE:
                cause = f"its inputs magnify an error {row['gain']:,.0f} times as much"
                sizes = self.study.calibration.inputs[row["matrix"]].covariance.diagonal().sqrt()
                if (times := float(sizes.max() / sizes[sizes > 0].median())) >= _NOTABLE**2:
                    cause += f" (channel {int(sizes.argmax())} is {times:,.0f} times the median)"
                if row["sensitivity"] >= _NOTABLE * row["gain"]:
                    cause += " and the predictions lean on its outputs"
            causes.append(
                f"it is {row['sensitivity']:,.0f} times as sensitive to noise, since {cause}"
            )
        if row["error"] >= _NOTABLE:
            causes.append(
                f"outlying weights make its squared error {row['error']:,.0f} times as large"
            )
        why = f"Beside the median matrix, {'; and '.join(causes)}."
        routed = f" An estimated {row['routing']:.0%} of that is from tokens that change expert."
        return (
            f"Rounding only {row['matrix']} to 4 bits gives a KL of "
            f"{display.plus_minus(row['kl'], row['kl_se'])}.{routed * (row['routing'] > 0.2)} "
            f"{why if causes else 'Nothing sets it far apart from the median matrix.'}"
        )


def _kl_at(curve: pd.DataFrame, nbytes: float) -> float:
    return math.exp(np.interp(nbytes, curve["bytes"], np.log(curve["kl"])))
