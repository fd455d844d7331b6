import random

import pytest
import tokenizers
import torch
from transformers import PreTrainedTokenizerFast

from workbench.models.spelling import Speller


@pytest.fixture(scope="module")
def sentencepiece():
    """Llama 2's kind: ▁ for a space, and <0xE6> for a byte."""
    names = ["▁", "▁the", "a", "\ufffd", *(f"<0x{byte:02X}>" for byte in range(256))]
    inner = tokenizers.Tokenizer(
        tokenizers.models.Unigram([(name, -1.0) for name in names], 3, byte_fallback=True)
    )
    inner.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    steps = tokenizers.decoders
    inner.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)]
    )
    return PreTrainedTokenizerFast(tokenizer_object=inner)


def test_any_text_is_its_tokens_joined(bundled, sentencepiece):
    seeded = random.Random(0)
    parts = [" the", "a", " ", " ,", "\n", "é", "東", "😀", "“", "\ufffd", "Ġ", "\x00"]
    for tokenizer in (bundled.tokenizer, sentencepiece):
        for _ in range(100):
            text = "".join(seeded.choices(parts, k=8))
            ids = torch.tensor(tokenizer.encode(text, add_special_tokens=False))
            tokens = Speller(tokenizer)(ids)
            assert "".join(tokens) == text and len(tokens) == len(ids)


def test_a_character_goes_to_its_first_token_and_a_stray_byte_is_named(bundled):
    spell, ids = Speller(bundled.tokenizer), torch.tensor(bundled.tokenizer.encode("東a"))
    assert spell(ids) == ["東", "", "", "a"]
    assert spell(ids[1:]) == spell.each(ids)[1:] == [r"\x9d", r"\xb1", "a"]
