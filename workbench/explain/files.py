"""What a page says about compressed files of a model, each beside the original."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import pandas as pd
import torch

from workbench import plots
from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.open import open_checkpoint
from workbench.checkpoints.wbk import WbkFile, weight_count
from workbench.core import display, paper
from workbench.core.errors import InputError, check_count
from workbench.core.files import StrPath
from workbench.core.hub import public_name
from workbench.explain import figures
from workbench.explain.harm import require_memory
from workbench.explain.parts import parts_of
from workbench.explain.scoring import ANSWER_TOKENS, Loaded, file_bytes, score_files
from workbench.explain.section import Section, megabytes, passages, verbatim
from workbench.families.registry import unpacked
from workbench.ggufio import open_gguf
from workbench.models.paging import reading_bytes
from workbench.models.read_back import read_back
from workbench.models.scorer import Protocol, Scorer, summarize
from workbench.models.spelling import Speller
from workbench.models.verdict import NO_KL, distinct_names, leaders, ratio, verdict
from workbench.study.study import Study
from workbench.weights.engine import hash_files

_CONTEXT, _WORST, _WORDS_BEFORE = 4096, 6, 12


def open_files(files: Sequence[StrPath]) -> list[Checkpoint]:
    """Open .gguf and .wbk files, and refuse anything else."""
    opened = [open_checkpoint(file) for file in files]
    for file in (each for each in opened if not (each.is_gguf or isinstance(each, WbkFile))):
        raise InputError(f"{file.name}: is not a .gguf or .wbk file; `evaluate` takes any model")
    return opened


class FileReport:
    """Compares .gguf and .wbk files with the study's model. Each method gives a `Section`.

    Memory is given for a `context` of so many tokens: by default 4,096, or the model's if less.
    """

    SECTIONS = (
        ("verdict", "Verdict"),
        ("scores", "Scores"),
        ("parts", "Bytes and harm, by role and layer"),
        ("types", "Types"),
        ("worst_tokens", "The tokens that went most wrong"),
        ("answers", "Answers side by side"),
        ("memory", "Memory to run it"),
        ("model_card", "For a model card"),
    )

    def __init__(self, study: Study, files: Sequence[StrPath], context: int | None = None) -> None:
        if isinstance(files, str) or not isinstance(files, Sequence) or not files:
            raise InputError(f"need a list of one or more files; got {files!r:.60}")
        if context is not None:
            check_count("context", context)
        opened = open_files(files)
        ready = [read_back(file, study.source, study.allowance) for file in opened]
        whole = [file for file in ready if unpacked(file).is_gguf and not file.is_step35]
        held = sum(4 * file.parameters for file in whole)  # transformers cannot page these
        require_memory(study, max(map(reading_bytes, opened)), held)
        self.study, self._original = study, public_name(study.source.name)
        self.files = dict(zip(distinct_names([f.name for f in opened]), opened, strict=True))
        self._bytes = {name: file_bytes(file) for name, file in self.files.items()}
        self._hashes = {name: hash_files(file.files) for name, file in self.files.items()}
        self._ready = dict(zip(self._hashes.values(), ready, strict=True))
        self._context = context or min(_CONTEXT, study.model.context or _CONTEXT)

    @cached_property
    def _loaded(self) -> Loaded:
        return Loaded(self.study, self._ready)

    @cached_property
    def per_token(self) -> dict[str, pd.DataFrame]:
        """Each file's scores of every token. `text` is a number among the study's texts."""
        tables = dict(zip(self._loaded.files, score_files(self._loaded), strict=True))
        return {name: tables[self._hashes[name]] for name in self.files}

    @property
    def _protocols(self) -> list[Protocol]:
        return [Protocol(**each) for each in next(iter(self.per_token.values())).attrs["protocols"]]

    def _by_text(self) -> Iterator[tuple[str, dict[str, pd.DataFrame]]]:
        for number, text in enumerate(self.study.text):
            yield text.name, {name: t[t["text"] == number] for name, t in self.per_token.items()}

    @cached_property
    def _scores(self) -> pd.DataFrame:
        return pd.DataFrame(
            {"file": name, "bytes": self._bytes[name], "text": text, **summarize(table)}
            for text, tables in self._by_text()
            for name, table in tables.items()
        )

    def verdict(self) -> Section:
        """Say which file is better on each text; of one file, how it differs from the original."""
        sizes = ", and ".join(f"{name} takes {megabytes(n)}" for name, n in self._bytes.items())
        sizes += f". The original, {self._original}, takes {megabytes(self.study.source.nbytes)}."
        if len(self.files) == 1:
            lines = [_alone(text, *pair) for text, t in self._by_text() for pair in t.items()]
        else:
            lines = [verdict(text, tables) for text, tables in self._by_text()]
            wins = [tied[0] for _, t in self._by_text() if len(tied := leaders(t)) == 1]
            if len(wins) == len(lines) and len(set(wins)) == 1:
                larger = [n for n, size in self._bytes.items() if size < self._bytes[wins[0]]]
                cost = f"but it is larger than {' and '.join(larger)}"
                lines.append(
                    f"So {wins[0]} is the closest to the original"
                    f"{' on every text' * (len(lines) > 1)}, "
                    f"{cost if larger else 'and no other file is smaller'}."
                )
        notes = [
            f"{name} differs from the original in {'; in '.join(table.attrs['differences'])}. It "
            "was given the original's tokens, so these scores do not show what that costs."
            for name, table in self.per_token.items()
            if table.attrs["differences"]
        ]
        return Section(self._scores, [*lines, sizes, *notes])

    def scores(self) -> Section:
        """Give the KL, its 99th percentile, top-token agreement and perplexity on each text."""
        columns = {"text": "text", "file": "file", "kl": "KL (nats per token)"}
        columns |= {"kl_p99": "99th percentile", "top1_agreement": "same top token"}
        columns |= {"perplexity": "perplexity", "reference_perplexity": "the original's"}
        # A perplexity's own error is that of the text, and says nothing of the file.
        shown = paper.table(self._scores.drop(columns="perplexity_se"), columns)
        return Section(self._scores, [shown, self.method])

    @property
    def method(self) -> str:
        """How the scores were made, in words."""
        first = (protocols := self._protocols)[0]
        texts = "; ".join(f"{p.text} ({p.origin}, {p.tokens:,} tokens)" for p in protocols)
        return (
            f"KL is from {self._original}, on {first.placement} windows of up to {first.window} "
            f"tokens of: {texts}. Weights were decoded, and run in {first.dtype}."
        )

    def parts(self) -> Section:
        """Measure the KL of the original with one role, or a few layers, taken from each file."""
        return parts_of(self._loaded, self._hashes)

    def types(self) -> Section:
        """Draw each file's types, or its bits per weight, by layer and role."""
        parts, tables = list[Any](), []
        for name, file in self.files.items():
            try:
                if isinstance(file, WbkFile):
                    table = file.table()
                    ax = plots.bits_map(table, ax=figures.axes(name))
                    bits = table.loc[table["coding"] == "rounded", "bits_per_weight"]
                    words = f"gives its matrices {bits.min():.1f} to {bits.max():.1f} bits a weight"
                else:
                    table = (opened := open_gguf(file.files[0])).role_table()
                    ax = plots.type_map(opened, ax=figures.axes(name))
                    shares = table.groupby("type")["share"].sum().drop("").nlargest(4).items()
                    listed = ", ".join(f"{share:.0%} {kind}" for kind, share in shares)
                    words = f"is, by bytes, {listed}"
            except InputError as error:
                parts.append(f"In {name}, {error}.")
                continue
            tables.append(table.assign(file=name))
            parts += [f"{name} {words}.", figures.figure_of(ax)]
        return Section(pd.concat(tables) if tables else pd.DataFrame(), parts)

    def worst_tokens(self) -> Section:
        """List each file's tokens with the highest KL, with its top guess and the original's."""
        model, length, parts = self.study.model, self._protocols[0].window, list[Any]()
        cuts = [Scorer.on(model, [t], length, self.study.windows).windows for t in self.study.text]
        spell, tables = Speller(model.tokenizer), []
        for name, table in self.per_token.items():
            if (total := table["kl"].sum()) < NO_KL * len(table):
                parts.append(f"{name} predicts every token as the original does.")
                continue
            rows = []
            each = math.ceil(_WORST / len(cuts))  # or the hardest text would fill the table
            ranked = table.sort_values("kl", ascending=False)
            ranked = ranked.drop_duplicates(["token", "guess", "reference_guess"])
            for row in ranked.groupby("text").head(each).to_dict("records"):
                *before, token = spell(cuts[row["text"]][row["window"]].tokens)[
                    : row["position"] + 1
                ]
                theirs, ours = spell.each(torch.tensor([row["reference_guess"], row["guess"]]))
                words = "".join(before[-_WORDS_BEFORE:]), display.whole_tokens([*before, token])[-1]
                shown = (display.in_order(repr(piece)) for piece in (*words, theirs, ours))
                rows.append([self.study.text[row["text"]].name, *shown, f"{row['kl']:.3g}"])
            headings = ["text", "after", "true token", "the original's guess", "its guess", "KL"]
            tables.append((worst := pd.DataFrame(rows, columns=headings)).assign(file=name))
            share = table["kl"].nlargest(math.ceil(len(table) / 100)).sum() / total
            summary = (
                f"In {name}, the worst 1 % of {len(table):,} tokens hold {share:.0%} of the KL."
            )
            parts += [f"{summary} These are the worst of each text.", passages(worst)]
        return Section(pd.concat(tables) if tables else pd.DataFrame(), parts)

    def answers(self) -> Section:
        """Show what the original and each file say, always taking the likeliest token."""
        said = {name: table.attrs["answers"] for name, table in self.per_token.items()}
        prompts, originals, _, chats = zip(*next(iter(said.values())), strict=True)
        table = pd.DataFrame(
            {"question" if all(chats) else "prompt": prompts, "original": originals}
        )
        for name, rows in said.items():
            table.insert(len(table.columns), name, [row[2] for row in rows], allow_duplicates=True)
        same = ", and ".join(
            f"{name} in {sum(row[1] == row[2] for row in rows)}" for name, rows in said.items()
        )
        why = "These are not all chats, for want of a chat template or a short question. "
        words = (
            f"{why * (not all(chats))}Each model wrote up to {ANSWER_TOKENS} tokens, always the "
            f"likeliest. Of the {len(table)} cases, the original's words are matched by {same}."
        )
        return Section(table, [words, passages(table)])

    def memory(self) -> Section:
        """Add each file's weights to the 16-bit keys and values of the context."""
        try:
            layout, context = self.study.model.layout, self._context
        except InputError as error:
            return Section(pd.DataFrame(), [f"The size of the cache is not known: {error}."])
        kept = sum(
            heads * (min(context, layout.window) if layer in layout.sliding else context)
            for layer, heads in enumerate(layout.kv_heads)
        )
        cache, rows, lines = layout.cache_bytes * kept // max(sum(layout.kv_heads), 1), [], []
        for name, file in self.files.items():
            held = sum(info.nbytes for info in file.tensors.values())
            rows.append({"file": name, "weights": held, "cache": cache, "total": held + cache})
            once = " once it is decoded, as it must be to run" * isinstance(file, WbkFile)
            lines.append(
                f"{name} needs {megabytes(held + cache)}: its weights take {megabytes(held)}{once}."
            )
        most = self.study.model.context or context
        words = (
            f"At a context of {context:,} tokens"
            f"{f', which is past the {most:,} that the model was made for' * (context > most)}, "
            f"keys and values take {megabytes(cache)} at 16 bits. A runtime adds its own buffers."
        )
        return Section(pd.DataFrame(rows), [words, *lines])

    def model_card(self) -> Section:
        """Give a Markdown table with a row for each file."""
        table = pd.DataFrame({"file": list(self.files), "mb": [*self._bytes.values()]})
        table["bits_per_weight"] = 8 * table["mb"] / weight_count(self.study.source)
        table["mb"] /= 1e6
        columns = {"file": "file", "mb": "MB", "bits_per_weight": "bits per weight"}
        for number, (text, tables) in enumerate(self._by_text()):
            scores = pd.DataFrame(map(summarize, tables.values()))
            table[[f"kl_{number}", f"kl_{number}_se"]] = scores[["kl", "kl_se"]]
            columns[f"kl_{number}"] = f"KL on {text}"
        overall = pd.DataFrame(map(summarize, self.per_token.values()))
        table = table.join(overall[["kl_p99", "top1_agreement"]])
        columns |= {"kl_p99": "KL, 99th percentile", "top1_agreement": "same top token"}
        card = paper.table(table, columns)
        card = replace(card, note=f"{card.note} {self.method}")
        return Section(card.numbers, [verbatim(card.markdown.strip())])


def _alone(text: str, name: str, table: pd.DataFrame) -> str:
    if (scores := summarize(table))["kl"] < NO_KL:
        return f"On {text}, {name} predicts as the original does."
    original = pd.DataFrame({"window": table["window"], "loss": table["reference_loss"]})
    middle, low, high = ratio(original, table.drop(columns="kl"))
    outcome = "worse than the original" if low > 1 else "better at this text than the original"
    return (
        f"On {text}, {name} has a KL of {display.plus_minus(scores['kl'], scores['kl_se'])} nats, "
        f"and keeps the top token {scores['top1_agreement']:.0%} of the time. By perplexity it is "
        f"{'too close to call' if low <= 1 <= high else outcome}: {middle:.4g} times the "
        f"original's (95 % interval {low:.4g} to {high:.4g})."
    )
