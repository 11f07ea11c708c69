"""Known forms of calls and reasoning, which probing cannot learn. See docs/tools.md."""

from logitd._text.chat.forms import CallForm, Notation, Quote, ReasoningForm

_QUOTED = (Quote('"', '"', escapes=True), Quote("'", "'", escapes=True))
_LITERALS = Notation(
    "{",
    tuple(quote._replace(closing=f"{quote.closing}: ") for quote in _QUOTED),
    _QUOTED,
    ", ",
    "}",
)
"""JSON's or Python's. Templates write either, and their models do not always follow them."""


def _tags(before_key: str, before_value: str, after_value: str, closing: str) -> Notation:
    key, string = Quote(before_key, before_value), Quote("", after_value)
    return Notation("", (key,), (string,), "", closing, _LITERALS)


_PYTHON = Notation("(", (Quote("", "="),), _QUOTED, ", ", ")", _LITERALS)

NOTATIONS = {
    "Qwen": _tags("\n<parameter=", ">\n", "\n</parameter>", "\n</function>"),
    "Seed": _tags("\n<parameter=", ">", "</parameter>", "\n</function>"),
    "GLM-4.5": _tags("\n<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>", "\n</tool_call>"),
    "GLM-4.7": _tags("<arg_key>", "</arg_key><arg_value>", "</arg_value>", "</tool_call>"),
    "Ling": _tags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>", "\n</tool_call>"),
    "MiniMax": _tags('\n<parameter name="', '">', "</parameter>", "\n</invoke>"),
    "Gemma": Notation(
        "{", (Quote("", ":"), Quote('<|"|>', '<|"|>:')), (Quote('<|"|>', '<|"|>'),), ",", "}"
    ),
    "Python": _PYTHON,
}
"""The ways to write arguments other than JSON. The text around them is learnt from the template."""

REASONING_FORMS = (
    ReasoningForm(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        after="<|start|>assistant",
        headers=(
            "<|channel|>final<|message|>",
            "<|channel|>final <|constrain|>json<|message|>",
            "<|channel|>commentary<|message|>",
        ),
    ),
    ReasoningForm("<|channel>thought", "<channel|>"),
    ReasoningForm("[THINK]", "[/THINK]"),
    ReasoningForm("<seed:think>", "</seed:think>"),
)
"""Those other than `<think>`."""

TURN_ENDS = ("<|observation|>", "<|call|>", "<|eom_id|>", "<|tool_response>")
"""What a model writes to hand over to a tool. Not every checkpoint lists it as an end."""

FALLBACK_FORM = CallForm(
    openings=('<tool_call>\n{"name": "',),
    middles=('", "arguments": ',),
    betweens=('}\n</tool_call>\n<tool_call>\n{"name": "',),
    closings=("}\n</tool_call>",),
)


def _json_list(*tags: str) -> CallForm:
    openings = tuple(f'{tag}[{{"name": "' for tag in tags)
    return CallForm(openings, ('", "arguments": ',), ('}, {"name": "',), ("}]",))


TRAINED_FORMS = (
    (
        "namespace functions {",  # gpt-oss names the channel first, and its template the function.
        CallForm(
            openings=(" to=functions.", "<|channel|>commentary to=functions."),
            middles=(
                " <|constrain|>json<|message|>",
                "<|constrain|>json<|message|>",
                "<|channel|>commentary <|constrain|>json<|message|>",
                " json<|message|>",
                "<|message|>",
            ),
            betweens=(),
            closings=(),
        ),
    ),
    (
        "Environment: ipython",  # Llama 3
        CallForm(('{"name": "', '<|python_tag|>{"name": "'), ('", "parameters": ',), (), ("}",)),
    ),
    # Mistral's models may leave out the ids that their templates write.
    ("[AVAILABLE_TOOLS]", _json_list("[TOOL_CALLS]")),
    ("[AVAILABLE_TOOLS]", _json_list("[TOOL_CALLS] ")),
    ("[AVAILABLE_TOOLS]", CallForm(("[TOOL_CALLS]",), ("[ARGS]",), (), ())),
    # The templates of Granite 3 and the first of LFM2 list tools, and write no calls.
    ("<|start_of_role|>tools<|end_of_role|>", _json_list("<tool_call>", "<|tool_call|>")),
    ("<|start_of_role|>available_tools<|end_of_role|>", _json_list("<|tool_call|>", "<tool_call>")),
    (
        "List of tools: ",
        CallForm(("<|tool_call_start|>[",), ("",), (", ",), ("]<|tool_call_end|>",), _PYTHON),
    ),
)
"""What a model writes and its template does not, by a text that its prompt with tools holds.

It adds spellings to a learnt form that has one of its openings. If it has closings, it also stands
alone where the template writes no calls.
"""
