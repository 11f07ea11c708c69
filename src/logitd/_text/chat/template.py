"""Turns messages into a prompt with the model's chat template."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import xxhash

from logitd._protocol.errors import LoadError, RequestError
from logitd._text.chat import history, roles
from logitd._text.chat.forms import CallForm, ReplyForm, Thinking
from logitd._text.chat.known_forms import FALLBACK_FORM
from logitd._text.chat.probing import QUESTION, REASONING_KEYS, Message, TemplateTraits, Tool
from logitd._text.chat.transcript import GENERATION, Transcript, TurnEnds
from logitd._text.files import read_settings, read_text
from logitd._text.tokenizer.markers import Markers
from logitd._text.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    import jinja2

FIXED_DATE = "2025-01-01"
"""What `strftime_now` reports, so that replies repeat. The kwarg `date` overrides it."""

_OWN_VARIABLES = (
    "messages",
    "tools",
    "add_generation_prompt",
    "continue_final_message",
    GENERATION,
)
_COUNTS = "logitd counts"
_END_MARK = "LOGITD_END_OF_PREFILL "


class ChatPrompt(NamedTuple):
    text: str
    """For the tokenizer alone, as markers in it may be escaped."""
    form: ReplyForm


def read_sources(folder: Path) -> dict[str, str]:
    sources = {p.stem: read_text(p) for p in folder.glob("additional_chat_templates/*.jinja")}
    if (path := folder / "chat_template.jinja").is_file():
        sources["default"] = read_text(path)
    if sources:
        return sources
    for name in ("tokenizer_config.json", "chat_template.json"):
        if saved := read_settings(folder / name).get("chat_template"):
            if isinstance(saved, str):
                return {"default": saved}
            try:
                named = (
                    saved if isinstance(saved, dict) else {t["name"]: t["template"] for t in saved}
                )
            except (KeyError, TypeError):
                raise LoadError(
                    f"chat_template in {folder / name} must be a string, or a list of objects "
                    "with a name and a template."
                ) from None
            return {str(key): str(source) for key, source in named.items()}
    return {}


def _with_parsed_arguments(call: Mapping[str, Any]) -> dict[str, Any]:
    arguments = call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        # A call that ran out of tokens is not JSON, and is still valid history.
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    function = {"name": call["function"]["name"], "arguments": arguments}
    identity = {"id": call["id"]} if call.get("id") else {}
    return identity | {"type": "function", "function": function}


def _as_templates_expect(message: Mapping[str, Any], knows_developer: bool) -> Message:
    plain = {key: value for key, value in message.items() if value is not None}
    content = plain.get("content", "")
    if not isinstance(content, str):
        content = "".join(part.get("text") or part.get("refusal") or "" for part in content)
    plain["content"] = content
    if calls := plain.pop("tool_calls", None):
        plain["tool_calls"] = [_with_parsed_arguments(call) for call in calls]
    if "reasoning_content" in plain:
        plain = dict.fromkeys(REASONING_KEYS, plain["reasoning_content"]) | plain
    if plain["role"] == "developer" and not knows_developer:
        plain["role"] = "system"
    return plain


def _variables(kwargs: Mapping[str, Any], reasoning_effort: str | None) -> dict[str, Any]:
    if taken := [name for name in _OWN_VARIABLES if name in kwargs]:
        raise RequestError(
            f"chat_template_kwargs cannot set {taken[0]}, which comes from the request itself.",
            "chat_template_kwargs",
        )
    variables: dict[str, Any] = {}
    if reasoning_effort is not None:
        variables["enable_thinking"] = reasoning_effort != "none"
        variables["reasoning_effort"] = reasoning_effort
    return variables | dict(kwargs)


def is_continued(role: str, has_calls: bool, requested: bool | None) -> bool:
    """Whether the reply goes on with such a final message."""
    possible = role == "assistant" and not has_calls
    if requested and not possible:
        raise RequestError(
            "continue_final_message needs a final assistant message with no tool calls.",
            "continue_final_message",
        )
    return possible and requested is not False


def _cut_at_mark(text: str) -> str:
    before, mark, after = text.rpartition(_END_MARK.strip())
    if not mark:
        raise RequestError(
            "The chat template leaves out the final assistant message, so it cannot be continued. "
            "Set continue_final_message to false.",
            "continue_final_message",
        )
    # A template that trims messages never shows the model one that ends in whitespace.
    return before if after.startswith(" ") else before.rstrip()


@contextmanager
def _running_template() -> Iterator[None]:
    try:
        yield
    except RequestError:
        raise
    except Exception as error:  # A template is a program, and can fail in any way.
        raise RequestError(f"The model's chat template failed: {error}", "messages") from None


class _Template:
    """One template, compiled when first used."""

    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self.source = source
        self._tokenizer = tokenizer
        endings = filter(None, (tokenizer.token_bytes[token] for token in tokenizer.eos_ids))
        self._endings = [end.decode(errors="replace") for end in endings]
        self.traits = TemplateTraits(self.render, source, self._endings)

    @cached_property
    def _compiled(self) -> "jinja2.Template":
        from logitd._text.chat.jinja import compile_template

        return compile_template(self.source)

    def render(
        self,
        messages: list[Message],
        tools: list[Tool] | None,
        prompt: bool,
        variables: Mapping[str, Any],
        pace: Callable[[], None] | None = None,
    ) -> str:
        from logitd._text.chat.jinja import PACE

        def strftime_now(layout: str) -> str:
            return datetime.fromisoformat(variables.get("date", FIXED_DATE)).strftime(layout)

        return self._compiled.render(
            {"documents": None, "strftime_now": strftime_now}
            | self._tokenizer.named_tokens
            | dict(variables)
            | {"messages": messages, "tools": tools, "add_generation_prompt": prompt, PACE: pace}
        )

    @cached_property
    def turn_markers(self) -> Markers:
        """The markers that open or close a turn."""
        tokenizer, traits = self._tokenizer, self.traits
        added, bounds = tokenizer.added_ids, {tokenizer.bos_id, *tokenizer.eos_ids}
        found = {text for text in added if text.strip() and text in traits.between_turns}
        before, after = traits.around_results
        if not any(text in before for text in found if added[text] not in bounds):
            # A result is then a turn with markers of its own, as Mistral's [TOOL_RESULTS].
            special = (text for text in added if added[text] in tokenizer.special_ids)
            found.update(text for text in special if text in before or text in after)
        return Markers(found | {text for text in added if added[text] in bounds})

    @cached_property
    def turn_ends(self) -> TurnEnds:
        after = self.traits.after_answers
        added = [text for text in self._tokenizer.added_ids if text.strip()]
        return TurnEnds(*after, self._endings, [text for text in added if text in "".join(after)])

    def conversation(
        self,
        turns: list[Message],
        tools: list[Tool],
        prompt: bool,
        variables: Mapping[str, Any],
        pace: Callable[[], None] | None = None,
    ) -> tuple[str, CallForm | None]:
        """Renders a conversation. Returns its text, and the form of any tools and calls in it."""
        traits = self.traits

        def text(turns: list[Message], tools: list[Tool] | None = None) -> str:
            placed = history.with_thoughts_placed(turns, traits)
            return self.render(placed, tools, prompt, variables, pace)

        if not (tools or any(turn["role"] == "tool" or "tool_calls" in turn for turn in turns)):
            return text(turns), None
        if calls := traits.calls:
            shown = history.as_template_takes(tools, traits) if tools else None
            try:
                return text(history.in_own_form(turns, calls, traits), shown), calls
            except RequestError:
                raise
            except Exception:
                # Templates that rewrite a schema fail on some valid ones, which ours can show.
                if traits.probe([QUESTION], shown, prompt=True):
                    raise
        return text(history.in_fallback_form(turns, tools, traits.has_system_role)), FALLBACK_FORM


def _thinking(traits: TemplateTraits, text: str, prefill: str | None, enabled: bool) -> Thinking:
    opening, closing = traits.reasoning.opening, traits.reasoning.closing
    if prefill:
        return Thinking.OPEN if prefill.rfind(opening) > prefill.rfind(closing) else Thinking.OVER
    if prefill is not None and traits.reasoning.headers:
        return Thinking.OVER
    if text.endswith(closing) and traits.gap_after_reasoning:
        return Thinking.CLOSING
    if text.rstrip().endswith(closing):
        return Thinking.OVER
    if text.rstrip().endswith(opening):
        return Thinking.OPEN
    return Thinking.POSSIBLE if enabled and traits.reasons else Thinking.UNEXPECTED


def _inside_content(form: ReplyForm) -> ReplyForm:
    """Adapts a form to a prefill, after which a call must first end the open message."""
    calls, reasoning = form.calls, form.reasoning
    if calls and form.calls_are_messages:
        gap = reasoning.closing + reasoning.after
        calls = calls._replace(openings=tuple(gap + opening for opening in calls.openings))
    return form._replace(calls=calls, reasoning=reasoning._replace(headers=()))


class ChatTemplate:
    """A model's templates. Their text is as transformers renders, but for markers and lost roles.

    A model without one loads too, and refuses only when asked to render.
    """

    def __init__(self, sources: Mapping[str, str], tokenizer: Tokenizer) -> None:
        self.sources = sources
        self._tokenizer = tokenizer
        self._templates = {name: _Template(text, tokenizer) for name, text in sources.items()}
        self.digest = xxhash.xxh3_128_hexdigest(json.dumps(sorted(sources.items())).encode())

    @cached_property
    def end_of_turn(self) -> int | None:
        """The end-of-sequence token that the template writes after an assistant's message."""
        ends = self._tokenizer.eos_ids
        default = self._templates.get("default")
        text = default.traits.after_answers[0] if default else ""
        after = self._tokenizer.encode_fragment(text).tolist()
        return next((token for token in (*after, *ends) if token in ends), None)

    @cached_property
    def opens_turn_with_bos(self) -> bool:
        """Whether BOS is a turn's marker, as `<|im_start|>` is, and so no start of a document."""
        bos = self._tokenizer.bos_id
        if bos in self._tokenizer.eos_ids:
            return False
        header = self._probe([QUESTION], prompt=True).partition(QUESTION["content"])[2]
        return bos in self._tokenizer.encode_fragment(header).tolist()

    @cached_property
    def markers(self) -> Markers:
        """The special tokens, and the other added tokens but whitespace that a template writes."""
        tokenizer = self._tokenizer
        always = {tokenizer.bos_id, *tokenizer.eos_ids, *tokenizer.special_ids}
        written = cache(lambda: "\n".join(each.traits.written for each in self._templates.values()))
        return Markers(
            text
            for text, token in tokenizer.added_ids.items()
            if token in always or (text.strip() and text in written())
        )

    @cached_property
    def fewest_tokens_of_a_call(self) -> int:
        """A lower bound on what one more call with its result adds to a prompt."""
        lengths = []
        for count in 1, 2:
            function = {"name": "f", "arguments": {}}
            calls = [{"id": str(number), "function": function} for number in range(count)]
            results = [{"role": "tool", "tool_call_id": call["id"]} for call in calls]
            try:
                text = self.render([QUESTION, {"role": "assistant", "tool_calls": calls}, *results])
            except RequestError:
                return 0
            lengths.append(len(self._tokenizer.encode_fragment(text.text)))
        # Less a margin, since other names and ids may join their neighbours in a token.
        return (lengths[1] - lengths[0]) * 3 // 4

    @cached_property
    def first_marker(self) -> int | None:
        """The added token that a conversation starts with, if it starts with one."""
        first = self._tokenizer.encode_fragment(self._probe([QUESTION], prompt=True))[:1].tolist()
        return next((token for token in first if token in self._tokenizer.added_ids.values()), None)

    @property
    def starts_with_bos(self) -> bool:
        return self.first_marker is not None and self.first_marker == self._tokenizer.bos_id

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Tool] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        reasoning_effort: str | None = None,
        continue_final_message: bool | None = None,
        add_generation_prompt: bool = True,
        parse_special: bool = False,
        merge_roles: bool = True,
        pace: Callable[[], None] | None = None,
    ) -> ChatPrompt:
        """Renders messages and tools in OpenAI's shape. A final assistant message is continued.

        `pace` is called often, and can stop the work by raising `RequestError`.
        """
        template, turns, tools = self._prepared(messages, tools, parse_special)
        variables = _variables(kwargs or {}, reasoning_effort)
        if "documents" in variables and not parse_special:
            variables["documents"] = self.markers.escape(variables["documents"])
        final = turns[-1]
        continues = is_continued(final["role"], "tool_calls" in final, continue_final_message)
        prefill = turns[-1]["content"] if continues else None
        if continues:
            turns[-1]["content"] += _END_MARK

        traits = template.traits
        prompt = add_generation_prompt and not continues

        def written(turns: list[Message]) -> tuple[str, CallForm | None]:
            return template.conversation(turns, tools, prompt, variables, pace)

        with _running_template():
            if merge_roles:
                turns = roles.arranged(turns, lambda marked: written(marked)[0])
            text, calls = written(turns)
        if continues:
            text = _cut_at_mark(text)
        form = ReplyForm(
            _thinking(traits, text, prefill, bool(variables.get("enable_thinking", True))),
            calls if tools else None,
            traits.reasoning,
            replaces_own=calls is FALLBACK_FORM and traits.knows_tools,
        )
        return ChatPrompt(text, _inside_content(form) if continues else form)

    def as_given(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any],
        pace: Callable[[], None] | None = None,
    ) -> str:
        """Renders messages of any role as they are. The caller escapes their markers."""
        template, prompt = self._choose(False), bool(variables.get("add_generation_prompt"))
        with _running_template():
            return template.render(list(messages), None, prompt, variables, pace)

    def transcript(
        self, messages: Sequence[Message], tools: Sequence[Tool], first: int
    ) -> tuple[Transcript, ReplyForm]:
        """Renders a finished conversation, whose assistant counts from message `first` on."""
        template, turns, shown = self._prepared(messages, tools, parse_special=False)

        def written(turns: list[Message], variables: Mapping[str, Any] = {}) -> str:
            with _running_template():
                return template.conversation(turns, shown, False, variables)[0]

        # Merging renumbers the turns.
        turns = [turn | {_COUNTS: number >= first} for number, turn in enumerate(turns)]
        with _running_template():
            turns = roles.arranged(turns, lambda t: template.conversation(t, shown, False, {})[0])
            counts = [turn.pop(_COUNTS) and turn["role"] == "assistant" for turn in turns]
            text, calls = template.conversation(turns, shown, False, {})
        counted = [number for number, is_counted in enumerate(counts) if is_counted]
        form = ReplyForm(replaces_own=calls is FALLBACK_FORM and template.traits.knows_tools)
        return Transcript(written, turns, counted, calls, template.turn_ends, text), form

    def _prepared(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Tool] | None,
        parse_special: bool,
    ) -> tuple[_Template, list[Message], list[Tool]]:
        template, tools = self._choose(bool(tools)), list(tools or ())
        if not messages:
            raise RequestError("A conversation needs at least one message.", "messages")
        turns = [_as_templates_expect(m, "developer" in template.source) for m in messages]
        if parse_special:
            return template, turns, tools
        return template, [self._escaped(t, template) for t in turns], self.markers.escape(tools)

    def _probe(self, messages: list[Message], prompt: bool = False) -> str:
        default = self._templates.get("default")
        return default.traits.probe(messages, prompt=prompt) if default else ""

    def _escaped(self, message: Message, template: _Template) -> Message:
        """Escapes markers: none of an assistant's, and of an instruction's those of turns."""
        if message["role"] == "assistant":
            return message
        markers = template.turn_markers if message["role"] in roles.INSTRUCTIONS else self.markers
        return {k: v if k == "role" else markers.escape(v) for k, v in message.items()}

    def _choose(self, has_tools: bool) -> _Template:
        name = "tool_use" if has_tools and "tool_use" in self._templates else "default"
        if name in self._templates:
            return self._templates[name]
        found = f", only {', '.join(sorted(self._templates))}" if self._templates else ""
        raise RequestError(
            f"This model has no {'default ' if found else ''}chat template{found}. Send a prompt "
            "instead of messages, or put a chat_template.jinja in the model's folder.",
            "messages",
        )
