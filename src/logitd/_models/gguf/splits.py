"""How each byte-level tokenizer cuts a text before it merges. A GGUF file holds only the name."""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]
    """Each cuts the pieces that the one before it left."""
    whole_words: bool = False
    """A piece that is in the vocabulary is one token, whatever the merges would make of it."""
    adds_bos: bool = False
    composes: bool = False
    """The text is first put in Unicode's form NFC."""


_SUFFIX = "'s|'t|'re|'ve|'m|'ll|'d"
_SPACES = r"\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_ONE_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = rf"{_SUFFIX}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|{_SPACES}"


def _like_gpt4(number: str, letter: str = r"\p{L}") -> tuple[str]:
    others = rf" ?[^\s{letter}\p{{N}}]+[\r\n]*|\s*[\r\n]+|{_SPACES}"
    return (rf"(?i:{_SUFFIX})|{_LEAD}[{letter}]+|{number}|{others}",)


def _by_case(number: str, suffix: str = "") -> tuple[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return (rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|\s*[\r\n]+|{_SPACES}",)


# DeepSeek's list of the letters that have a case leaves out a few blocks.
_CASED = (
    r"[\p{Lu}\p{Ll}\p{Lt}\x{295}&&[^\x{560}\x{588}\x{10C7}-\x{10FF}\x{1C80}-\x{1C8A}"
    r"\x{2D00}-\x{2D2D}\x{A790}-\x{A7FA}\x{AB30}-\x{AB6D}\x{10570}-\x{105BC}\x{10D50}-\x{10D85}"
    r"\x{16E40}-\x{16ED3}\x{1D400}-\x{1DFFF}]]"
)
_MARKS = r"[!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3000}-\x{3002}]"
_EAST_ASIAN = r"[\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}]+"
_KANA_AND_HAN = r"[\x{3040}-\x{30FF}\x{4E00}-\x{9FA5}]+"
_DEEPSEEK_V3 = (
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"
    rf"|\s*[\r\n]+|{_SPACES}"
)

_BY_NAMES = {
    "gpt-2 phi-2 granite-docling": PreTokenizer((_GPT2,)),
    "mpt olmo": PreTokenizer((_GPT2,), composes=True),
    "smollm starcoder refact minerva-7b": PreTokenizer((_ONE_DIGIT, _GPT2)),
    "command-r": PreTokenizer((_ONE_DIGIT, _GPT2), composes=True),
    "llama-bpe llama3 llama-v3 falcon3 lfm2": PreTokenizer(_like_gpt4(_THREE_DIGITS), True, True),
    "dbrx smaug-bpe": PreTokenizer(_like_gpt4(_THREE_DIGITS)),
    "glm4 glm5": PreTokenizer(_like_gpt4(_THREE_DIGITS), whole_words=True),
    "deepseek-v3": PreTokenizer((_THREE_DIGITS, _KANA_AND_HAN, _DEEPSEEK_V3)),
    "qwen2 deepseek-r1-qwen": PreTokenizer(_like_gpt4(_ONE_DIGIT), composes=True),
    "qwen35": PreTokenizer(_like_gpt4(_ONE_DIGIT, r"\p{L}\p{M}"), composes=True),
    "tekken pixtral": PreTokenizer(_by_case(_ONE_DIGIT), True, True),
    "gpt-4o": PreTokenizer(_by_case(_THREE_DIGITS, f"(?i:{_SUFFIX})?"), True),
    "deepseek-coder": PreTokenizer(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _EAST_ASIAN, _ONE_DIGIT)
    ),
    "deepseek-llm": PreTokenizer(
        (r"[\r\n]", rf"\s?{_CASED}+", rf"\s?{_MARKS}+", r"\s+$", _EAST_ASIAN, r"\p{N}+")
    ),
}
SPLITS = {name: splits for names, splits in _BY_NAMES.items() for name in names.split()}
