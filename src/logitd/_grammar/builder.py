"""Compiles Lark with llguidance, within limits, into a grammar's first state."""

import json
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TYPE_CHECKING, TypeVar

from logitd._grammar import lark
from logitd._grammar.errors import GrammarError, explain
from logitd._grammar.matcher import (
    CompiledGrammar,
    GrammarConstraint,
    ScoutedConstraint,
    UnforcedConstraint,
)
from logitd._grammar.metered import ParserLimits
from logitd._grammar.schema.probes import LEXER_FUEL
from logitd._grammar.vocabulary import GrammarVocabulary
from logitd._protocol.limits import MIB

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLParserLimits

T = TypeVar("T")
Parts = dict[str, str]
"""Lark grammars by name. The first is the top one."""

_MOST_ITEMS_AT_A_PLACE = 2_000
# A schema's items do not grow with the text, and its translation keeps them below this.
_MOST_ITEMS_OF_A_SCHEMA = 10_000
_STACK_PER_CHARACTER = 4096
_LARGEST_STACK_MIB = 512
_NO_FORCING = '\n%llguidance {"no_forcing": true}'
_stack_size_lock = threading.Lock()


def _with_stack(size: int, work: Callable[[], T]) -> T:
    """Runs `work` on a thread with that much stack, which costs memory only where it is touched."""
    with ThreadPoolExecutor(1, "logitd-grammar") as pool:
        with _stack_size_lock:
            usual = threading.stack_size(size)
            try:
                result = pool.submit(work)
            finally:
                threading.stack_size(usual)
        return result.result()


def _limits(parts: Parts, level: ParserLimits | None) -> "LLParserLimits":
    from llguidance import LLParserLimits

    if level is None:
        return LLParserLimits(
            verbose_errors=False,
            max_items_in_row=_MOST_ITEMS_OF_A_SCHEMA,
            step_lexer_fuel=LEXER_FUEL,
        )
    items = min(sum(map(lark.items, parts.values())) + level.readings, _MOST_ITEMS_AT_A_PLACE)
    return LLParserLimits(verbose_errors=False, max_items_in_row=items, step_max_items=level.items)


class MatcherBuilder:
    def __init__(self, vocabulary: GrammarVocabulary, forget: Callable[[], None]) -> None:
        from llguidance import LLTokenizer, TokenizerWrapper

        self.vocabulary = vocabulary
        self._forget = forget
        ends = sorted(vocabulary.ends) or None
        self._tokenizer = LLTokenizer(TokenizerWrapper(vocabulary), eos_token=ends)

    def build(
        self, parts: Parts, param: str, users_lark: bool, level: ParserLimits | None
    ) -> GrammarConstraint:
        limits, length = _limits(parts, level), sum(map(len, parts.values()))
        # llguidance recurses along references between rules, and a long chain of them would
        # overflow an ordinary stack and kill the process.
        stack = min(16 + length * _STACK_PER_CHARACTER // MIB, _LARGEST_STACK_MIB) * MIB

        def without_forcing() -> "LLMatcher":
            return self._matcher({name: text + _NO_FORCING for name, text in parts.items()}, limits)

        @cache
        def unforced() -> GrammarConstraint:
            return UnforcedConstraint(_with_stack(stack, without_forcing), plain)

        def forced() -> GrammarConstraint:
            matcher = self._matcher(parts, limits, quote=users_lark)
            if users_lark:
                first: GrammarConstraint = ScoutedConstraint(matcher, without_forcing(), origin)
            else:
                first = GrammarConstraint(matcher, origin)
            first.prepare()
            return first

        plain = CompiledGrammar(self.vocabulary, param, length, self._forget)
        origin = plain._replace(unforced=unforced)
        return _with_stack(stack, forced)

    def _matcher(self, parts: Parts, limits: "LLParserLimits", quote: bool = False) -> "LLMatcher":
        from llguidance import LLMatcher

        grammars = [{"name": name, "lark_grammar": text} for name, text in parts.items()]
        text = json.dumps({"grammars": grammars})
        matcher = LLMatcher(self._tokenizer, text, log_level=0, limits=limits)
        if matcher.is_error():
            raise GrammarError(explain(matcher.get_error(), quote=quote))
        if warnings := matcher.get_grammar_warnings():
            raise GrammarError(explain(warnings[0]))
        return matcher
