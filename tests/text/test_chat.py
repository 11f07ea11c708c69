import json

import pytest

from logitd._protocol.errors import RequestError
from logitd._text.chat.forms import CallForm, Thinking
from logitd._text.chat.known_forms import FALLBACK_FORM
from logitd._text.chat.template import ChatTemplate, read_sources
from logitd._text.tokenizer.tokenizer import Tokenizer
from tests.support.tiny import CHAT_TEMPLATE, write_byte_level_tokenizer
from tests.text.templates import (
    ALWAYS_THINKS,
    BARE,
    QUESTION,
    SPECIAL,
    TAGGED,
    THINKS,
    WEATHER,
    XML,
)

DIALECT = """\
{{ bos_token }}
{% set seen = namespace(turns=0) %}
{% for message in messages %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {% set seen.turns = seen.turns + 1 %}
    {% generation %}{{ message.content | trim }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{{ seen.turns }} {{ tools | tojson(indent=1) }} {{ mood }} {{ documents }}
{{ dict(a=1) }} {{ dict.fromkeys("ab") }}
"""
PREFILL = {"role": "assistant", "content": "It is "}
SILENCE = {"role": "user", "content": ""}


def history(arguments):
    function = {"name": "weather", "arguments": arguments}
    call = {"id": "call_1", "type": "function", "function": function}
    return [
        QUESTION,
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": "Rain."},
    ]


@pytest.fixture
def render(byte_level):
    return lambda source, *args, **kwargs: ChatTemplate({"default": source}, byte_level).render(
        *args, **kwargs
    )


@pytest.mark.parametrize(
    "source", [CHAT_TEMPLATE, DIALECT, THINKS], ids=["plain", "dialect", "thinks"]
)
@pytest.mark.parametrize("continues", [False, True])
def test_text_equals_transformers(render, tiny_model, source, continues):
    from transformers import AutoTokenizer

    messages = [{"role": "system", "content": "Be <brief>."}, QUESTION, PREFILL]
    kwargs = {"mood": "calm", "enable_thinking": False}
    expected = AutoTokenizer.from_pretrained(tiny_model).apply_chat_template(
        messages,
        chat_template=source,
        tokenize=False,
        add_generation_prompt=not continues,
        continue_final_message=continues,
        **kwargs,
    )
    # The dialect skips system messages, as transformers lets it.
    how = {"continue_final_message": continues, "merge_roles": source is not DIALECT}
    assert render(source, messages, kwargs=kwargs, **how).text == expected


@pytest.mark.parametrize("source", [TAGGED, BARE, SPECIAL], ids=["tag", "bare", "id"])
def test_tools_equal_transformers_where_the_template_takes_them(render, tiny_model, source):
    from transformers import AutoTokenizer

    expected = AutoTokenizer.from_pretrained(tiny_model).apply_chat_template(
        history({"city": "Köln"}),
        tools=[WEATHER],
        chat_template=source,
        tokenize=False,
        add_generation_prompt=True,
    )
    assert render(source, history('{"city":"Köln"}'), tools=[WEATHER]).text == expected


def json_form(opening, middle, between, closing):
    return CallForm((opening,), (middle,), (between,) if between else (), (closing,))


TAGGED_FORM = json_form(*(part[0].replace("tool_call", "call") for part in FALLBACK_FORM[:4]))


@pytest.mark.parametrize(
    ("source", "form"),
    [
        (TAGGED, TAGGED_FORM),
        (ALWAYS_THINKS, TAGGED_FORM),
        (BARE, json_form('{"name": "', '", "parameters": ', None, "}")),
        (SPECIAL, json_form('<|endoftext|>[{"name": "', '", "arguments": ', '}, {"name": "', "}]")),
        (XML, FALLBACK_FORM),
        (CHAT_TEMPLATE, FALLBACK_FORM),
    ],
    ids=["tag", "thinks", "bare", "id", "xml", "none"],
)
def test_the_form_of_calls_is_learnt(render, source, form):
    learnt = render(source, [QUESTION], tools=[WEATHER]).form
    assert (learnt.calls, learnt.replaces_own) == (form, source is XML)
    assert render(source, history("{}")).form.calls is None


def test_a_template_that_drops_tools_is_given_them_as_text(render):
    messages = [*history('{"city":"Köln"}'), {"role": "user", "content": "So?"}]
    turns = render(CHAT_TEMPLATE, messages, tools=[WEATHER]).text.split("<|im_start|>")[1:]
    assert turns[0].startswith("system\n")
    assert json.dumps(WEATHER["function"], ensure_ascii=False) in turns[0]
    assert turns[2:] == [
        'assistant\n<tool_call>\n{"name": "weather", "arguments": {"city": "Köln"}}\n</tool_call>'
        "<|im_end|>\n",
        "user\n<tool_response>\nRain.\n</tool_response>\nSo?<|im_end|>\n",
        "assistant\n",
    ]


def test_definitions_join_the_first_message_where_there_is_no_system_role(render):
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('No system.') }}{% endif %}"
    text = render(refusal + CHAT_TEMPLATE, [QUESTION], tools=[WEATHER]).text
    assert text.startswith("<|im_start|>user\nYou can call")
    assert text.count("<|im_start|>") == 2


def test_messages_as_clients_send_them(render):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "developer", "content": parts, "name": None}, *history('{"cut sh')]
    text = render(TAGGED, messages).text
    assert text.startswith("<|im_start|>system\nab<|im_end|>")
    assert "cut sh" in text
    assert "None" not in text


@pytest.mark.parametrize(
    ("source", "prefill", "effort", "thinking"),
    [
        (CHAT_TEMPLATE, None, None, Thinking.UNEXPECTED),
        (THINKS, None, "high", Thinking.POSSIBLE),
        (THINKS, None, "none", Thinking.OVER),
        (ALWAYS_THINKS, None, None, Thinking.OPEN),
        (THINKS, "<think>Well,", None, Thinking.OPEN),
        (THINKS, "<think>a</think>It", None, Thinking.OVER),
    ],
    ids=range(6),
)
def test_where_the_prompt_leaves_the_reasoning(render, source, prefill, effort, thinking):
    messages = [QUESTION] + [{"role": "assistant", "content": prefill}] * bool(prefill)
    assert render(source, messages, reasoning_effort=effort).form.thinking is thinking


def test_the_date_is_fixed_unless_given(render):
    source = "{{ strftime_now('%d %b %Y') }}"
    assert render(source, [SILENCE]).text == "01 Jan 2025"
    assert render(source, [SILENCE], kwargs={"date": "2030-05-06"}).text == "06 May 2030"


def test_templates_by_name_and_in_files(tmp_path):
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]
    write_byte_level_tokenizer(tmp_path, chat_template=named)
    listed = ChatTemplate(read_sources(tmp_path), Tokenizer.load(tmp_path))
    texts = [listed.render([QUESTION], tools=t, merge_roles=False).text for t in ([], [WEATHER])]
    assert texts == ["plain", "tools"]
    (tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbffrom\r\nfile\r\n")
    filed = ChatTemplate(read_sources(tmp_path), Tokenizer.load(tmp_path))
    assert filed.render([SILENCE]).text == "from\nfile"
    assert filed.digest != listed.digest


def test_the_end_of_a_turn_is_the_templates(tmp_path):
    write_byte_level_tokenizer(tmp_path, chat_template=CHAT_TEMPLATE.replace("im_end", "endoftext"))
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [2, 0]}')
    assert ChatTemplate(read_sources(tmp_path), Tokenizer.load(tmp_path)).end_of_turn == 0


def test_a_model_without_a_template_says_so(tmp_path):
    write_byte_level_tokenizer(tmp_path, chat_template=None)
    template = ChatTemplate(read_sources(tmp_path), Tokenizer.load(tmp_path))
    with pytest.raises(RequestError, match="no chat template"):
        template.render([QUESTION])


@pytest.mark.parametrize(
    ("source", "messages", "options", "message"),
    [
        ("{{ raise_exception('Roles must alternate.') }}", [QUESTION], {}, "Roles must alternate"),
        ("{% if %}", [QUESTION], {}, "chat template failed"),
        ("{{ messages.__class__.__mro__ }}", [QUESTION], {}, "unsafe"),
        ("{{ messages.append(1) }}", [QUESTION], {}, "unsafe"),
        ("{{ dict.update(messages[0], role='x') }}", [QUESTION], {}, "no attribute 'update'"),
        ("{{ dict['clear'](messages[0]) }}", [QUESTION], {}, "no attribute 'clear'"),
        ("{{ (dict | attr('pop'))(messages[0], 'role') }}", [QUESTION], {}, "no attribute 'pop'"),
        ("{{ namespace(__html__=1) }}", [QUESTION], {}, "cannot hold"),
        ("fixed", [QUESTION], {}, r"leaves out `messages\[0\]`, whose role is user"),
        ("fixed", [QUESTION, PREFILL], {"merge_roles": False}, "cannot be continued"),
        ("fixed", [QUESTION], {"continue_final_message": True}, "needs a final assistant"),
        ("fixed", [QUESTION], {"kwargs": {"messages": []}}, "cannot set messages"),
    ],
)
def test_failures_are_request_errors(render, source, messages, options, message):
    with pytest.raises(RequestError, match=message):
        render(source, messages, **options)
