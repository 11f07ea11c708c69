"""Turns each kind of grammar into a constraint. Every kind goes by way of Lark."""

import json
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache, partial
from typing import Any, NamedTuple

from logitd._engine.jobs.constraint import Constraint
from logitd._grammar import chat, lark, schema
from logitd._grammar.builder import MatcherBuilder, Parts
from logitd._grammar.either import CallsOrContent
from logitd._grammar.errors import GrammarError
from logitd._grammar.gbnf.parser import is_gbnf
from logitd._grammar.gbnf.writer import to_lark
from logitd._grammar.inline import with_inline_schemas
from logitd._grammar.metered import MeteredConstraint
from logitd._grammar.vocabulary import GrammarVocabulary
from logitd._protocol.errors import RequestError
from logitd._protocol.limits import Limits
from logitd._protocol.warnings import Warnings
from logitd._text.chat.forms import ArgumentTypes, ReplyForm
from logitd._text.tokenizer.tokenizer import Tokenizer

_CACHED_GRAMMARS = 64
_LARGEST_CACHED = 128 << 10


class _Translation(NamedTuple):
    parts: Parts
    may_be_ambiguous: bool = False
    users_lark: bool = False
    notes: chat.ToolNotes = chat.ToolNotes()


class _CacheEntry(NamedTuple):
    for_request: Callable[[], Constraint]
    notes: chat.ToolNotes


_Translate = Callable[[str, GrammarVocabulary], _Translation]


def _json(text: str, _: GrammarVocabulary) -> _Translation:
    return _Translation({"answer": schema.to_lark(text)[0]})


def _regex(text: str, _: GrammarVocabulary) -> _Translation:
    return _Translation({"answer": f"start: {lark.pattern(text)}"})


def _choice(text: str, _: GrammarVocabulary) -> _Translation:
    options = " | ".join(map(lark.string, json.loads(text)))
    return _Translation({"answer": f"start: CHOICE\nCHOICE: {options}"})


def _gbnf(text: str, vocabulary: GrammarVocabulary) -> _Translation:
    return _Translation({"answer": to_lark(text, vocabulary)}, may_be_ambiguous=True)


def _lark(text: str, _: GrammarVocabulary) -> _Translation:
    answer, schemas = with_inline_schemas(text)
    return _Translation({"answer": answer} | schemas, may_be_ambiguous=True, users_lark=True)


@dataclass(frozen=True)
class _Tools:
    """Translates the text of a list of tools. Unlike a closure, it can be a cache's key."""

    calling: chat.CallOptions

    def __call__(self, text: str, vocabulary: GrammarVocabulary) -> _Translation:
        answer, notes = chat.tool_calls(json.loads(text), self.calling, vocabulary)
        return _Translation({"answer": answer}, notes=notes)


class Grammars:
    """Compiles and caches grammars on the caller's thread, so the engine gets working ones.

    `param` names the request's field in errors. With a chat prompt's `form`, the grammar starts
    after the reasoning block, where the model writes one.
    """

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, limits: Limits) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._max_size = limits.max_grammar_size
        self._setup_lock = threading.Lock()
        self._cached_compile = lru_cache(_CACHED_GRAMMARS)(self._compile)

    def json_schema(self, source: Any, param: str, form: ReplyForm | None = None) -> Constraint:
        with _blaming(param):
            text = source if isinstance(source, str) else schema.dumps(source)
        return self._compiled(_json, text, param, form).for_request()

    def json_object(self, param: str, form: ReplyForm | None = None) -> Constraint:
        return self.json_schema({"type": "object"}, param, form)

    def regex(self, pattern: str, param: str, form: ReplyForm | None = None) -> Constraint:
        return self._compiled(_regex, pattern, param, form).for_request()

    def choice(
        self, options: Sequence[str], param: str, form: ReplyForm | None = None
    ) -> Constraint:
        if not options:
            raise _refusal(param, "it lists no choice.")
        text = json.dumps(list(options), ensure_ascii=False)
        return self._compiled(_choice, text, param, form).for_request()

    def grammar(self, text: str, param: str, form: ReplyForm | None = None) -> Constraint:
        """Compiles GBNF if the first rule is defined with `::=`, and otherwise Lark."""
        text = text.removeprefix("\ufeff")
        translate = _gbnf if is_gbnf(text) else _lark
        return self._compiled(translate, text, param, form).for_request()

    def tool_calls(
        self,
        tools: Sequence[Mapping[str, Any]],
        form: ReplyForm,
        warnings: Warnings,
        *,
        callable_names: Collection[str] | None = None,
        several: bool = True,
    ) -> tuple[Constraint, Mapping[str, ArgumentTypes]]:
        """Compiles calls of the named tools, by default of any, after text if the form allows.

        With it come the types of their arguments, by which the reply has to be read.
        """
        assert form.calls, "the prompt was rendered without tools"
        with _blaming("tools"):
            text = schema.dumps(tools)
        names = None if callable_names is None else frozenset(callable_names)
        preamble = chat.Preamble.of(form) if form.calls_are_messages else None
        calling = chat.CallOptions(form.calls, preamble, names, not form.call_starts_reply, several)
        compiled = self._compiled(_Tools(calling), text, "tools", None if preamble else form)
        for message in compiled.notes.warnings:
            warnings.add("schema_not_enforced", message)
        return compiled.for_request(), compiled.notes.functions

    def either(
        self, calls: Constraint, content: Constraint, form: ReplyForm, after_result: bool = False
    ) -> Constraint:
        # After a user's message, prose may well be the preamble to a call.
        return CallsOrContent(calls, content, form, self._builder().vocabulary, after_result)

    def _compiled(
        self, translate: _Translate, text: str, param: str, form: ReplyForm | None
    ) -> _CacheEntry:
        try:
            size = len(text.encode())
        except UnicodeEncodeError:
            raise _refusal(param, "it holds a lone surrogate, which is not a character.") from None
        if size > self._max_size:
            raise RequestError(
                f"`{param}` takes {size:,} bytes, and the limit is {self._max_size:,} "
                "(--max-grammar-size).",
                param,
            )
        compile_ = self._cached_compile if size <= _LARGEST_CACHED else self._compile
        with _blaming(param):
            return compile_(translate, text, param, chat.Preamble.of(form) if form else None)

    def _compile(
        self, translate: _Translate, text: str, param: str, preamble: chat.Preamble | None
    ) -> _CacheEntry:
        builder = self._builder()
        translation = translate(text, builder.vocabulary)
        compiled = self._built(translation, param)  # Fails now, not after the reasoning.
        if preamble is None:
            return compiled
        parts = {"reply": preamble.to_lark(builder.vocabulary)} | translation.parts
        return self._built(translation._replace(parts=parts), param)

    def _built(self, translation: _Translation, param: str) -> _CacheEntry:
        build = partial(self._builder().build, translation.parts, param, translation.users_lark)
        if not translation.may_be_ambiguous:
            return _CacheEntry(build(None).copy, translation.notes)
        named_ids = lark.named_ids(translation.parts["answer"])
        for_request = partial(MeteredConstraint, cache(build), param, named_ids)
        for_request()  # Compiles it, or fails.
        return _CacheEntry(for_request, translation.notes)

    def _builder(self) -> MatcherBuilder:
        with self._setup_lock:
            return self._made_builder

    @cached_property
    def _made_builder(self) -> MatcherBuilder:
        vocabulary = GrammarVocabulary(self._tokenizer, self._vocab_size)
        return MatcherBuilder(vocabulary, self._cached_compile.cache_clear)


def _refusal(param: str, reason: str) -> RequestError:
    return RequestError(f"`{param}` cannot be enforced: {reason}", param)


@contextmanager
def _blaming(param: str) -> Iterator[None]:
    try:
        yield
    except GrammarError as error:
        raise _refusal(param, str(error)) from None
    except RecursionError:
        raise _refusal(param, "it is nested too deeply.") from None
