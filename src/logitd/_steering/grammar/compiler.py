"""Turns each kind of grammar into a constraint. Every kind goes by way of Lark."""

import json
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property, lru_cache
from importlib.metadata import version
from typing import TYPE_CHECKING, Any, TypeVar

from logitd._protocol.errors import RequestError
from logitd._protocol.limits import MIB, Limits
from logitd._steering.grammar import chat, gbnf, lark, schema
from logitd._steering.grammar.errors import GrammarError, explain
from logitd._steering.grammar.matcher import GrammarConstraint, ScoutedConstraint
from logitd._steering.grammar.vocabulary import Vocabulary
from logitd._text.forms import ReplyForm, Thinking
from logitd._text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

T = TypeVar("T")

_CACHED_GRAMMARS = 64
_LARGEST_CACHED = 128 << 10
_STACK_PER_CHARACTER = 4096
_LARGEST_STACK_MIB = 512
_NO_FORCING = '\n%llguidance {"no_forcing": true}'
_stack_size_lock = threading.Lock()


def library_version() -> str:
    return f"llguidance {version('llguidance')}"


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


def _json(text: str) -> str:
    return f"start: %json {schema.serialise(text)}"


def _regex(text: str) -> str:
    return f"start: {lark.pattern(text)}"


def _choice(text: str) -> str:
    return "start: CHOICE\nCHOICE: " + " | ".join(map(lark.string, json.loads(text)))


class Grammars:
    """Compiles on the caller's time, so that the engine gets only grammars that work.

    `param` names the request's field in errors. With a chat prompt's `form`, the grammar starts
    after the reasoning block, where the model writes one.
    """

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, limits: Limits) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._max_size = limits.max_grammar_size
        self._setup_lock = threading.Lock()
        self._cached_compile = lru_cache(_CACHED_GRAMMARS)(self._compile)

    def json_schema(
        self, source: Any, param: str, form: ReplyForm | None = None
    ) -> GrammarConstraint:
        with _blaming(param):
            text = source if isinstance(source, str) else schema.dumps(source)
        return self._constraint(_json, text, param, form)

    def json_object(self, param: str, form: ReplyForm | None = None) -> GrammarConstraint:
        return self.json_schema({"type": "object"}, param, form)

    def regex(self, pattern: str, param: str, form: ReplyForm | None = None) -> GrammarConstraint:
        return self._constraint(_regex, pattern, param, form)

    def choice(
        self, options: Sequence[str], param: str, form: ReplyForm | None = None
    ) -> GrammarConstraint:
        if not options:
            raise _refusal(param, "it lists no choice.")
        return self._constraint(_choice, json.dumps(list(options), ensure_ascii=False), param, form)

    def grammar(self, text: str, param: str, form: ReplyForm | None = None) -> GrammarConstraint:
        """GBNF if the first rule is defined with `::=`, and otherwise Lark."""
        text = text.removeprefix("\ufeff")
        to_lark = gbnf.to_lark if gbnf.is_gbnf(text) else lark.checked
        return self._constraint(to_lark, text, param, form)

    def tool_calls(
        self,
        tools: Sequence[Mapping[str, Any]],
        choice: str | Mapping[str, str],
        form: ReplyForm,
        parallel: bool = True,
    ) -> GrammarConstraint:
        """`choice` is "auto", "required" or {"name": ...}, which makes exactly one call."""
        assert form.calls, "the prompt was rendered without tools"
        with _blaming("tools"):
            self._check_size(schema.dumps(tools), "tools")
            schemas = chat.argument_schemas(tools)
        if not isinstance(choice, str):
            name = choice["name"]
            if name not in schemas:
                raise RequestError(
                    f"`tool_choice` names {name!r}, which is not in `tools`.", "tool_choice"
                )
            schemas, parallel = {name: schemas[name]}, False
        text = chat.tool_calls(
            schemas, form.calls, self._vocabulary(), optional=choice == "auto", several=parallel
        )
        try:
            return self._constraint(str, text, "tools", form)
        except RequestError:
            # The fault lies in generated text, so look for the schema that it came from.
            for number, tool in enumerate(tools):
                if alone := schemas.get(tool["function"]["name"]):
                    self._constraint(_json, alone, f"tools[{number}].function.parameters", None)
            raise

    def _check_size(self, text: str, param: str) -> int:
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
        return size

    def _constraint(
        self, to_lark: Callable[[str], str], text: str, param: str, form: ReplyForm | None
    ) -> GrammarConstraint:
        size = self._check_size(text, param)
        compile_ = self._cached_compile if size <= _LARGEST_CACHED else self._compile
        with _blaming(param):
            return compile_(to_lark, text, param, form.thinking if form else Thinking.OVER).copy()

    def _compile(
        self, to_lark: Callable[[str], str], text: str, param: str, thinking: Thinking
    ) -> GrammarConstraint:
        vocabulary = self._vocabulary()
        answer = to_lark(text)
        users_lark = to_lark is lark.checked
        parts = {"answer": answer}
        if thinking in (Thinking.POSSIBLE, Thinking.OPEN):
            self._constraint(to_lark, text, param, None)  # Fails now, not after the reasoning.
            parts = {"reply": chat.after_reasoning(thinking, vocabulary)} | parts

        def build() -> GrammarConstraint:
            matcher = self._matcher(parts, quote=users_lark)
            if users_lark:
                scout = self._matcher({name: part + _NO_FORCING for name, part in parts.items()})
                constraint: GrammarConstraint = ScoutedConstraint(matcher, scout, vocabulary, param)
            else:
                constraint = GrammarConstraint(matcher, vocabulary, param)
            constraint.prepare()
            return constraint

        # llguidance recurses along references between rules, and a long chain of them would
        # overflow an ordinary stack and kill the process.
        stack_mib = min(16 + len(answer) * _STACK_PER_CHARACTER // MIB, _LARGEST_STACK_MIB)
        return _with_stack(stack_mib * MIB, build)

    def _matcher(self, parts: Mapping[str, str], quote: bool = False) -> "LLMatcher":
        """From Lark grammars by name. The first is the top one."""
        from llguidance import LLMatcher, LLParserLimits

        grammars = [{"name": name, "lark_grammar": text} for name, text in parts.items()]
        matcher = LLMatcher(
            self._tables[1],
            json.dumps({"grammars": grammars}),
            log_level=0,
            limits=LLParserLimits(verbose_errors=False),
        )
        if matcher.is_error():
            raise GrammarError(explain(matcher.get_error(), quote=quote))
        if warnings := matcher.get_grammar_warnings():
            raise GrammarError(explain(warnings[0]))
        return matcher

    def _vocabulary(self) -> Vocabulary:
        with self._setup_lock:
            return self._tables[0]

    @cached_property
    def _tables(self) -> "tuple[Vocabulary, LLTokenizer]":
        from llguidance import LLTokenizer, TokenizerWrapper

        vocabulary = Vocabulary(self._tokenizer, self._vocab_size)
        ends = sorted(vocabulary.ends) or None
        return vocabulary, LLTokenizer(TokenizerWrapper(vocabulary), eos_token=ends)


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
