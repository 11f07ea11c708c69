"""The tiny tokenizers, changed in ways that real ones differ."""

import json

from tests.support.sentencepiece import write_sentencepiece_tokenizer
from tests.support.tiny import write_byte_level_tokenizer


def update(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def write_prepending_tokenizer(folder, **settings):
    """As Llama 2's file: a space goes before the text, and after each special token."""
    write_sentencepiece_tokenizer(folder, **settings)
    steps = [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]
    normalizer = {"type": "Sequence", "normalizers": steps}
    update(folder / "tokenizer.json", normalizer=normalizer, pre_tokenizer=None)


def write_tokenizer_with_gaps(folder, **settings):
    """As SmolLM2's, it has no token for the bytes 0x04, 0x06 and 0xF1."""
    write_byte_level_tokenizer(folder, **settings)
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    for number, piece in enumerate("ĄĆñ"):
        model["vocab"][f"unused{number}"] = model["vocab"].pop(piece)
    update(folder / "tokenizer.json", model=model)
