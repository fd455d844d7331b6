"""Tokenizers of each kind, trained by the `tokenizers` library."""

import json
from functools import cache

from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from workbench.models import default_texts

KINDS = ["byte-level", "sentencepiece", "prefixed", "wordpiece", "unigram"]
TEXTS = [text.content[:40_000] + " naïve 信号\n##" * 40 for text in default_texts()[:2]]


@cache
def trained(kind, size=900):
    """The text of its tokenizer.json."""
    options = {"vocab_size": size, "special_tokens": ["<unk>"], "show_progress": False}
    model, trainer = models.BPE(), trainers.BpeTrainer(**options)
    split = pre_tokenizers.Metaspace()
    if kind == "byte-level":
        split = pre_tokenizers.ByteLevel(add_prefix_space=False)
        trainer = trainers.BpeTrainer(initial_alphabet=split.alphabet(), **options)
    elif kind == "prefixed":
        trainer = trainers.BpeTrainer(continuing_subword_prefix="##", **options)
    elif kind == "wordpiece":
        model, trainer = models.WordPiece(unk_token="<unk>"), trainers.WordPieceTrainer(**options)
        split = pre_tokenizers.Whitespace()
    elif kind == "unigram":
        model, trainer = models.Unigram(), trainers.UnigramTrainer(unk_token="<unk>", **options)
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = split
    tokenizer.train_from_iterator(TEXTS, trainer)
    return _as_converted(tokenizer) if kind == "sentencepiece" else tokenizer.to_str(pretty=True)


def _as_converted(tokenizer):
    """As Llama's: byte fallback, single characters last, and a merge for every split of a token."""
    whole = json.loads(tokenizer.to_str())
    pieces = sorted(whole["model"]["vocab"], key=lambda token: len(token) == 1)
    ids = {token: n for n, token in enumerate([*(f"<0x{b:02X}>" for b in range(256)), *pieces])}
    splits = ([token[:cut], token[cut:]] for token in pieces for cut in range(1, len(token)))
    merges = [pair for pair in splits if pair[0] in ids and pair[1] in ids]
    whole["model"] |= {"vocab": ids, "merges": merges, "byte_fallback": True}
    return json.dumps(whole, ensure_ascii=False, indent=2)


def files_of(model, **top):
    return {"tokenizer.json": json.dumps({"model": model, **top}).encode()}
