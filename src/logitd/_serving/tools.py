"""Chooses the grammar of a chat reply from the request's tools and its format."""

from logitd._engine.jobs.constraint import Constraint
from logitd._protocol.requests import ChatRequest
from logitd._protocol.warnings import Warnings
from logitd._serving.model import Model, tool_definitions
from logitd._text.chat.forms import ReplyForm, Thinking


def note_fallback(form: ReplyForm, warnings: Warnings) -> None:
    if form.replaces_own:
        warnings.add(
            "tool_form_not_recognised",
            "Tools, calls and results were written in logitd's form, which this model may use "
            "badly. Its chat template has a form of its own, but logitd does not know that form, "
            "or the template failed on one of the tools.",
        )


def _callable_names(request: ChatRequest) -> tuple[str, ...]:
    choice = request.tool_choice
    if choice and choice.name is not None:
        return (choice.name,)
    if choice and choice.allowed:
        return choice.allowed
    return tuple(tool.function.name for tool in request.tools or ())


class ReplyRules:
    """A reply's form and its grammar. The form is whole once the grammar has been compiled."""

    def __init__(self, model: Model, request: ChatRequest, form: ReplyForm) -> None:
        self._model = model
        self._request = request
        if request.tool_mode == "none":
            form = form._replace(calls=None)
        if request.language and form.thinking is Thinking.UNEXPECTED:
            # All of the text is in the grammar's language, even if it looks like reasoning.
            form = form._replace(thinking=Thinking.OVER)
        must_call = form.calls is not None and request.tool_mode == "required"
        self.form = form._replace(must_call=must_call, formatted=bool(request.language))

    def grammar(self, warnings: Warnings) -> Constraint | None:
        request, steering = self._request, self._model.steering
        note_fallback(self.form, warnings)
        # A format is checked even where a call must come, so a bad one is refused in every turn.
        content = steering.grammar(request.language, self.form)
        if self.form.calls is None:
            return content
        named = request.tool_choice is not None and request.tool_choice.name is not None
        calls, functions = steering.grammars.tool_calls(
            tool_definitions(request),
            self.form,
            warnings,
            callable_names=_callable_names(request),
            several=request.parallel_tool_calls and not named,
        )
        self.form = self.form._replace(functions=functions)
        if content is None or self.form.must_call:
            return calls
        after_result = request.messages[-1].role == "tool"
        return steering.grammars.either(calls, content, self.form, after_result)
