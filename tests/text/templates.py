"""Chat templates that write tools and reasoning in the ways of the common model families."""

_TOOLS = (
    "{% if tools %}<|im_start|>system\n"
    "{% for tool in tools %}{{ tool | tojson }}\n{% endfor %}<|im_end|>\n{% endif %}"
)


def _template(calls, generation_prompt=""):
    return (
        _TOOLS + "{% for message in messages %}<|im_start|>{{ message.role }}\n"
        "{{ message.content }}{% if message.tool_calls %}" + calls + "{% endif %}<|im_end|>\n"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
        + generation_prompt
        + "{% endif %}"
    )


_TAGGED_CALLS = (
    "{% for call in message.tool_calls %}{{ '' if loop.first else '\\n' }}"
    '<call>\n{"name": "{{ call.function.name }}", '
    '"arguments": {{ call.function.arguments | tojson }}}\n</call>{% endfor %}'
)
TAGGED = _template(_TAGGED_CALLS)
BARE = _template(
    "{% if message.tool_calls | length > 1 %}{{ raise_exception('One call only.') }}{% endif %}"
    "{% set call = message.tool_calls[0].function %}"
    '{"name": "{{ call.name }}", "parameters": {{ call.arguments | tojson }}}'
)
SPECIAL = _template(
    "<|endoftext|>[{% for call in message.tool_calls %}{{ call.function | tojson }}"
    "{{ '' if loop.last else ', ' }}{% endfor %}]"
)
XML = _template(
    "{% for call in message.tool_calls %}<function={{ call.function.name }}>"
    "{% for key, value in call.function.arguments.items() %}<{{ key }}>{{ value }}{% endfor %}"
    "{% endfor %}"
)
LIST_WITH_IDS = _template(
    "[TOOL_CALLS][{% for call in message.tool_calls %}"
    "{% if call.id | length != 9 %}{{ raise_exception('An id has nine characters.') }}{% endif %}"
    '{{ (call.function | tojson)[:-1] }}, "id": "{{ call.id }}"}'
    "{{ '' if loop.last else ', ' }}{% endfor %}]"
).replace("system\n", "system\n[AVAILABLE_TOOLS]")
LISTS_TOOLS_ONLY = _template("").replace("system\n", "<|start_of_role|>tools<|end_of_role|>")
THINKS = _template(
    _TAGGED_CALLS,
    "{% if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}",
)
ALWAYS_THINKS = _template(_TAGGED_CALLS, "{{ '<think>\\n' }}")

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Tells the weather in <a> café.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "maxLength": 8}},
            "required": ["city"],
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "clock"}}
QUESTION = {"role": "user", "content": "Is it raining?"}
