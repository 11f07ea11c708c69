"""The token that a text is scored after, and the one that each later window starts with."""

from logitd._text.chat.template import ChatTemplate
from logitd._text.tokenizer.tokenizer import Tokenizer

# Chat tuning renames end-of-sequence, so often only its spelling marks the document separator.
_SEPARATORS = ("<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>", "</s>", "<eos>")


def default_prefix(tokenizer: Tokenizer, template: ChatTemplate) -> list[int]:
    """BOS, unless there is none or it opens a chat turn. Then it is the document separator.

    It is empty if the model has neither, and several ids if the tokenizer adds several.
    """
    if tokenizer.bos_id is not None and not template.opens_turn_with_bos:
        return tokenizer.start_ids
    ends = tokenizer.eos_ids
    spelled = [tokenizer.added_ids[text] for text in _SEPARATORS if text in tokenizer.added_ids]
    ranked = [
        *(token for token in ends if token in spelled),
        *spelled,
        *(token for token in ends if token != template.end_of_turn),
        *ends,
    ]
    return ranked[:1]


def window_start(tokenizer: Tokenizer, template: ChatTemplate) -> list[int]:
    """The prefix, if the model was trained with it first in every context. Otherwise nothing."""
    if tokenizer.adds_bos or (template.starts_with_bos and not template.opens_turn_with_bos):
        return default_prefix(tokenizer, template)
    return []
