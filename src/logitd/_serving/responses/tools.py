"""A Responses request's tools as chat's functions, and their calls in the client's terms."""

from contextlib import suppress
from typing import NamedTuple

import pydantic_core

from logitd._interface.service import Json
from logitd._protocol import wire
from logitd._protocol.errors import RequestError
from logitd._protocol.responses.tools import (
    CallableTool,
    CustomTool,
    FunctionTool,
    HostedTool,
    NamespaceTool,
    ResponseToolChoice,
    Tool,
    ToolName,
)
from logitd._protocol.validation import shown
from logitd._protocol.warnings import Warnings

_TEXT_ARGUMENT = "input"


class _OfferedTool(NamedTuple):
    tool: CallableTool
    namespace: NamespaceTool | None
    param: str


def function_name(namespace: str | None, name: str) -> str:
    """The name that the model sees. A dot would be refused by OpenAI's chat."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def custom_arguments(text: str) -> str:
    """The arguments of the function that stands for a custom tool."""
    return wire.dumps({_TEXT_ARGUMENT: text}).decode()


def custom_input(arguments: str) -> str:
    """The text in such arguments, which may be cut short. Any others are the text themselves."""
    with suppress(ValueError):
        match pydantic_core.from_json(arguments, allow_partial="trailing-strings"):
            case {"input": str(text)}:
                return text
            case dict(members) if not members:
                return ""
    return arguments


class Toolbox:
    """The tools that the model is offered, by the names of their functions."""

    def __init__(self, tools: list[Tool]) -> None:
        self._tools = tools
        self._offered: dict[str, _OfferedTool] = {}
        for number, tool in enumerate(tools):
            if isinstance(tool, NamespaceTool):
                for place, member in enumerate(tool.tools):
                    self._offer(_OfferedTool(member, tool, f"tools[{number}].tools[{place}]"))
            elif not isinstance(tool, HostedTool):
                self._offer(_OfferedTool(tool, None, f"tools[{number}]"))
        self.params = [offered.param for offered in self._offered.values()]
        """Where the client put each of chat's tools."""
        for number, tool in enumerate(tools):
            if isinstance(tool, HostedTool) and not self._offered:
                raise RequestError(
                    f"`tools[{number}]` is the hosted tool {shown(tool.type)}, which logitd cannot "
                    "run, and there is no other. Offer a function that does its work.",
                    f"tools[{number}]",
                )

    def _offer(self, offered: _OfferedTool) -> None:
        tool, namespace, param = offered
        name = function_name(namespace.name if namespace else None, tool.name)
        if (other := self._offered.setdefault(name, offered)) is not offered:
            message = f"`{other.param}` and `{param}` have the same name, {shown(name)}."
            raise RequestError(message, "tools")

    def for_chat(self) -> list[Json]:
        return [
            {"type": "function", "function": _function(name, offered)}
            for name, offered in self._offered.items()
        ]

    def choice_for_chat(self, choice: ResponseToolChoice) -> str | Json:
        def named(name: str) -> Json:
            return {"type": "function", "function": {"name": name}}

        if choice.allowed is not None:
            names = {name for each in dict.fromkeys(choice.allowed) for name in self._find(each)}
            allowed = [named(name) for name in self._offered if name in names]
            return {
                "type": "allowed_tools",
                "allowed_tools": {"mode": choice.mode, "tools": allowed},
            }
        return named(self._find(choice.forced)[0]) if choice.forced else choice.mode

    def _find(self, wanted: ToolName) -> list[str]:
        """The functions that `tool_choice` means. It may leave a member's namespace out."""
        namespace, name = wanted
        if name is not None and function_name(namespace, name) in self._offered:
            return [function_name(namespace, name)]
        found = [
            function
            for function, (tool, group, _) in self._offered.items()
            if group
            and namespace in (None, group.name)
            and name in (None, tool.name, f"{group.name}.{tool.name}")
        ]
        if not found or (name is not None and len(found) > 1):
            where = "in several namespaces" if found else "not among the `tools`"
            label = shown(".".join(filter(None, wanted)))
            raise RequestError(f"`tool_choice` names {label}, which is {where}.", "tool_choice")
        return found

    def call_fields(self, function: str) -> Json:
        """The type, name and namespace of the item that calls this function."""
        if function not in self._offered:  # A remote engine may call anything.
            return {"type": "function_call", "name": function}
        tool, namespace, _ = self._offered[function]
        kind = "custom_tool_call" if isinstance(tool, CustomTool) else "function_call"
        return {"type": kind, "name": tool.name} | (
            {"namespace": namespace.name} if namespace else {}
        )

    def repeated(self) -> list[Json]:
        """The response's `tools`. A hosted one was not offered, and may hold a key."""
        return [_dumped(tool) for tool in self._tools if not isinstance(tool, HostedTool)]

    def warn(self, warnings: Warnings) -> None:
        """Adds a warning for each kind of thing that the model is not given."""
        if hosted := sorted({tool.type for tool in self._tools if isinstance(tool, HostedTool)}):
            warnings.add(
                "hosted_tool_ignored",
                f"The model was not offered {', '.join(f'`{kind}`' for kind in hosted)}, since "
                "logitd runs no hosted tools.",
            )
        for tool, _, _ in self._offered.values():
            form = tool.format if isinstance(tool, CustomTool) else None
            for name, is_asked, reason in (
                ("defer_loading", tool.defer_loading, "The model sees every tool."),
                ("async", tool.async_, "The model expects each result in the next turn."),
                ("output_schema", tool.gives("output_schema"), "No chat template shows it."),
            ):
                if is_asked:
                    warnings.add("ignored_field", f"A tool's `{name}` has no effect here. {reason}")
            if form and form.definition and form.syntax != "regex":
                warnings.add(
                    "tool_grammar_not_enforced",
                    f"The model is shown the grammar of {shown(tool.name)}, and is not held to it.",
                )


def _dumped(tool: CallableTool | NamespaceTool) -> Json:
    if isinstance(tool, NamespaceTool):
        return tool.model_dump(exclude={"tools"}) | {"tools": list(map(_dumped, tool.tools))}
    stated = tool.model_dump(by_alias=True, exclude_none=True)
    required = ("description", "parameters", "strict") if isinstance(tool, FunctionTool) else ()
    return dict.fromkeys(required) | stated


def _function(name: str, offered: _OfferedTool) -> Json:
    tool, namespace, _ = offered
    texts = [tool.description]
    # Once is enough, and a long one before each of many tools would fill the context.
    if namespace and namespace.description and tool is namespace.tools[0]:
        prefix = function_name(namespace.name, "")
        texts.insert(0, f"About the tools whose names start with {prefix}: {namespace.description}")
    if isinstance(tool, FunctionTool):
        fields = tool.model_dump(include={"parameters", "strict"}, exclude_none=True)
    else:
        text: Json = {"type": "string"}
        if (form := tool.format) and form.definition and form.syntax == "regex":
            text["pattern"] = f"^(?:{form.definition})$"
        elif form and form.definition:
            texts.append(f"`{_TEXT_ARGUMENT}` follows this Lark grammar:\n{form.definition}")
        schema = {"type": "object", "properties": {_TEXT_ARGUMENT: text}}
        fields = {
            "parameters": schema | {"required": [_TEXT_ARGUMENT], "additionalProperties": False}
        }
    stated = [text for text in texts if text is not None]
    return {"name": name} | ({"description": "\n\n".join(stated)} if stated else {}) | fields
