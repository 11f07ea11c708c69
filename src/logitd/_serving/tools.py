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


def reply_rules(
    model: Model, request: ChatRequest, form: ReplyForm, warnings: Warnings
) -> tuple[ReplyForm, Constraint | None]:
    """Fit the template's form of a reply to the request, and compile the reply's grammar."""
    if request.tool_mode == "none":
        form = form._replace(calls=None)
    if request.language and form.thinking is Thinking.UNEXPECTED:
        # All of the text is in the grammar's language, even if it looks like reasoning.
        form = form._replace(thinking=Thinking.OVER)
    must_call = form.calls is not None and request.tool_mode == "required"
    form = form._replace(must_call=must_call, formatted=bool(request.language))
    note_fallback(form, warnings)
    # A format is checked even where a call must come, so a bad one is refused in every turn.
    content, grammars = model.steering.grammar(request.language, form), model.steering.grammars
    if form.calls is None:
        return form, content
    named = request.tool_choice is not None and request.tool_choice.name is not None
    calls, functions = grammars.tool_calls(
        tool_definitions(request),
        form,
        warnings,
        callable_names=_callable_names(request),
        several=request.parallel_tool_calls and not named,
    )
    form = form._replace(functions=functions)
    if content is None or form.must_call:
        return form, calls
    return form, grammars.either(calls, content, form, request.messages[-1].role == "tool")
