"""Turns that are more than plain content. tests/serving/test_turn_scoring.py has the rest."""

from logitd._protocol.parts import Message
from logitd._text.chat.turns import Turn

QUESTION = Message(role="user", content="Is it raining?")
CALL = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
ASKED = "<|user|><|text|>Is it raining?<|end|><|assistant|>"


def render(messages, prompt):
    text = ""
    for message in messages:
        text += f"<|{message.role}|>" + (f"<|text|>{message.content}" if message.content else "")
        text += "<|tool|>weather<|stop|>" if message.tool_calls else "<|end|>"
    return text + "<|assistant|>" * prompt


def written(render, **fields):
    message = Message.model_validate({"role": "assistant", **fields})
    return Turn(render, [QUESTION], ["<|stop|>"]).written(message)


def test_a_call_starts_at_the_tag_that_sets_it_apart():
    assert written(render, tool_calls=[CALL]) == (ASKED, "<|tool|>weather")


def test_a_call_after_content_is_scored_with_it():
    found = written(render, content="Wait.", tool_calls=[CALL])
    assert found == (ASKED + "<|text|>", "Wait.<|tool|>weather")


def test_content_that_a_template_leaves_out_follows_the_generation_prompt():
    def silent(messages, prompt):
        return render(messages[:1], prompt)

    assert written(silent, content="No.") == (ASKED, "No.")


def test_a_call_that_changes_the_history_is_not_found():
    def announcing(messages, prompt):
        return "Tools. " * bool(messages[-1].tool_calls) + render(messages, prompt)

    assert written(announcing, tool_calls=[CALL]) is None
