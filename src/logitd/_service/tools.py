"""Chooses the grammar of a chat reply from the request's tools and its format."""

from logitd._protocol.requests import ChatRequest
from logitd._protocol.warnings import Warnings
from logitd._service.model import Model, tool_definitions
from logitd._steering.constraint import Constraint
from logitd._text.forms import ReplyForm, Thinking


def _callable_names(request: ChatRequest) -> tuple[str, ...]:
    choice = request.tool_choice
    if choice and choice.name is not None:
        return (choice.name,)
    if choice and choice.allowed:
        return choice.allowed
    return tuple(tool.function.name for tool in request.tools or ())


def with_tool_choice(form: ReplyForm, request: ChatRequest) -> ReplyForm:
    """The prompt's form, with what the request says of where calls may come."""
    if request.tool_mode == "none":
        return form._replace(calls=None)
    if request.tool_mode == "required":
        return form._replace(must_call=True)
    return form._replace(instead_of_content=_callable_names(request)) if request.language else form


def reply_grammar(
    model: Model, request: ChatRequest, form: ReplyForm, warnings: Warnings
) -> Constraint | None:
    # A format is checked even where a call must come, so that a bad one is refused in every turn.
    content = model.steering.grammar(request.language, form)
    if form.calls is None:
        return content
    grammars = model.steering.grammars
    named = request.tool_choice is not None and request.tool_choice.name is not None
    calls = grammars.tool_calls(
        tool_definitions(request),
        form,
        warnings,
        callable_names=_callable_names(request),
        several=request.parallel_tool_calls and not named,
    )
    return calls if content is None or form.must_call else grammars.either(calls, content, form)


class ReplyRules:
    """A reply's form and its grammar. The form is whole once the grammar has been compiled."""

    def __init__(self, model: Model, request: ChatRequest, form: ReplyForm) -> None:
        self._model = model
        self._request = request
        self.form = with_tool_choice(form, request)
        if request.language and form.thinking is Thinking.UNEXPECTED:
            # All of the text is in the grammar's language, even if it looks like reasoning.
            self.form = self.form._replace(thinking=Thinking.OVER)

    def grammar(self, warnings: Warnings) -> Constraint | None:
        return reply_grammar(self._model, self._request, self.form, warnings)
