"""Token ids as text, though a token may hold only some of a character's bytes."""

import re
from dataclasses import dataclass
from typing import Any

from torch import Tensor

# Byte-level vocabularies write a printable byte as itself, and the others from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + n): byte for n, byte in enumerate(sorted({*range(0x100)} - {*_PRINTABLE}))
}


@dataclass(frozen=True)
class Speller:
    """Token ids as text, or as their numbers if they were not given as text."""

    tokenizer: Any = None

    def __call__(self, ids: Tensor) -> list[str]:
        """Spell consecutive tokens. A character goes to its first token; the next may get ""."""
        pieces = self._bytes(ids)
        owners = [number for number, piece in enumerate(pieces) for _ in piece]
        texts, at = [""] * len(pieces), 0
        for character in b"".join(pieces).decode(errors="surrogateescape"):
            data = character.encode(errors="surrogateescape")
            texts[owners[at]] += data.decode(errors="backslashreplace")
            at += len(data)
        return texts

    def each(self, ids: Tensor) -> list[str]:
        r"""Spell unrelated tokens. Part of a character is shown as its bytes, like \xe6."""
        return [piece.decode(errors="backslashreplace") for piece in self._bytes(ids)]

    def _bytes(self, ids: Tensor) -> list[bytes]:
        if self.tokenizer is None:
            return [f"<{token}>".encode() for token in ids.tolist()]
        names = self.tokenizer.convert_ids_to_tokens(ids.tolist())
        texts = self.tokenizer.decode(ids[:, None].tolist(), clean_up_tokenization_spaces=False)
        return [_token_bytes(name or "", text) for name, text in zip(names, texts, strict=True)]


def _token_bytes(name: str, text: str) -> bytes:
    if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", name):
        return bytes.fromhex(byte[1])
    if "\ufffd" in text and all(character in _BYTE_OF for character in name):
        return bytes(_BYTE_OF[character] for character in name)
    # Decoded alone, a SentencePiece token loses its leading space.
    return (name.replace("▁", " ") if name.startswith("▁") else text).encode()
