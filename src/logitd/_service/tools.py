"""Chooses the grammar of a chat reply from the request's tools and its format."""

from logitd._protocol.requests import ChatRequest
from logitd._protocol.warnings import Warnings
from logitd._service.model import Model, tool_definitions
from logitd._steering.constraint import Constraint
from logitd._text.forms import ReplyForm


def reply_grammar(
    model: Model, request: ChatRequest, form: ReplyForm, warnings: Warnings
) -> Constraint | None:
    if request.tool_mode == "none":
        return model.steering.grammar(request.language, form)
    name = request.tool_choice and request.tool_choice.name
    return model.steering.grammars.tool_calls(
        tool_definitions(request),
        {"name": name} if name else request.tool_mode,
        form,
        parallel=request.parallel_tool_calls,
    )
