"""The `tools` and `tool_choice` of `/v1/responses`."""

import re
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import BeforeValidator, ConfigDict, Field, ValidationInfo, field_validator

from logitd._protocol import parts
from logitd._protocol.fields import ToolChoiceShapes
from logitd._protocol.validation import Body, Items, by_type, checked, invalid, shown

# OpenAI runs these, or has trained its models on a form of call for each.
_HOSTED = frozenset(
    {"apply_patch", "clock", "code_interpreter", "computer", "computer_use_preview", "file_search"}
    | {"image_generation", "local_shell", "mcp", "programmatic_tool_calling", "shell"}
    | {"tool_search", "video_read", "web_search", "web_search_preview"}
)
_DATE = re.compile(r"_\d{4}_\d\d_\d\d$")


class _Callable(Body):
    name: str = Field(min_length=1, max_length=256)
    description: str | None = None
    defer_loading: bool | None = Field(None, description="Every tool is shown, so true warns.")
    async_: bool | None = Field(
        None, alias="async", description="Results are awaited, so true warns."
    )
    allowed_callers: Items[Literal["direct", "programmatic"]] | None = None

    @field_validator("allowed_callers")
    @classmethod
    def _check_callers(cls, callers: list[str]) -> list[str]:
        if "direct" not in callers:
            raise invalid('should include "direct", since only the model makes calls here')
        return callers


class FunctionTool(_Callable, parts.Function):
    advice: ClassVar = {"function": "Here `name` and `parameters` go beside `type`."}

    type: Literal["function"] = "function"
    output_schema: dict[str, Any] | None = Field(None, description="No template shows it.")


class TextInput(Body):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class CustomTool(_Callable):
    """A tool that takes one text."""

    type: Literal["custom"]
    format: TextInput | None = None


class HostedTool(Body):
    """A tool that is built into OpenAI's service. The model is not shown it."""

    model_config = ConfigDict(json_schema_extra={"additionalProperties": True})

    type: str


def _is_hosted(kind: object) -> bool:
    return isinstance(kind, str) and _DATE.sub("", kind) in _HOSTED


CallableTool = FunctionTool | CustomTool
_CALLABLE: dict[str, type[Body]] = {"function": FunctionTool, "custom": CustomTool}


def _member(tool: object, info: ValidationInfo) -> Body:
    return by_type(tool, _CALLABLE, "function", info)


class NamespaceTool(Body):
    type: Literal["namespace"]
    name: str = Field(min_length=1, max_length=256)
    description: str = ""
    tools: Items[Annotated[CallableTool, checked(_member, CallableTool)]]


Tool = CallableTool | NamespaceTool | HostedTool


def _tool(tool: object, info: ValidationInfo) -> Body:
    if isinstance(tool, dict) and _is_hosted(tool.get("type")):
        return HostedTool(type=tool["type"])
    return by_type(tool, _CALLABLE | {"namespace": NamespaceTool}, "function", info)


def _with_few_members(tools: object) -> object:
    """Limits the namespaces' tools first, because checking a million would take seconds."""
    if isinstance(tools, list):
        groups = [tool.get("tools") for tool in tools[: parts.MAX_TOOLS] if isinstance(tool, dict)]
        if sum(len(group) for group in groups if isinstance(group, list)) > parts.MAX_TOOLS:
            raise invalid(f"may hold at most {parts.MAX_TOOLS:,} tools, in all of its namespaces")
    return tools


Tools = Annotated[
    Items[Annotated[Tool, checked(_tool, Tool)]],
    Field(max_length=parts.MAX_TOOLS),
    BeforeValidator(_with_few_members),
]


class ToolName(NamedTuple):
    namespace: str | None
    name: str | None
    """None stands for all the tools of the namespace."""


class ResponseToolChoice(NamedTuple):
    mode: str
    """`none`, `auto` or `required`."""
    forced: ToolName | None = None
    allowed: tuple[ToolName, ...] | None = None


def _tool_choice(value: object) -> ResponseToolChoice:
    match value:
        case "none" | "auto" | "required":
            return ResponseToolChoice(str(value))
        case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": list(tools)}:
            ours = [t for t in tools if not (isinstance(t, dict) and _is_hosted(t.get("type")))]
            # Where only hosted tools are allowed, reading them gives the refusal.
            return ResponseToolChoice(str(mode), allowed=tuple(map(_tool_name, ours or tools)))
        case {"type": kind} if kind != "allowed_tools":
            name = _tool_name(value)
            if name.name is None:
                return ResponseToolChoice("required", allowed=(name,))
            return ResponseToolChoice("required", name)
    raise invalid(
        'should be "none", "auto", "required", {"type": "function", "name": ...} or '
        '{"type": "allowed_tools", "mode": ..., "tools": [...]}'
    )


def _tool_name(tool: object) -> ToolName:
    match tool:
        case {"type": kind} if _is_hosted(kind):
            raise invalid(f"asks for the hosted tool {shown(kind)}, which logitd cannot run")
        case {"type": "namespace", "name": str(namespace)}:
            return ToolName(namespace, None)
        case {"name": str(name), **rest} if rest.get("type") in ("function", "custom", None):
            if isinstance(group := rest.get("namespace"), str | None):
                return ToolName(group, name)
    raise invalid('should name a tool as {"type": "function", "name": ...}')


ToolChoiceField = Annotated[ResponseToolChoice, checked(_tool_choice, ToolChoiceShapes)]
