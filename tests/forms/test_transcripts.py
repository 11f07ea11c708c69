"""With every real template, a scored chat has the template's ids and the assistant's mask."""

import re
from datetime import datetime
from types import SimpleNamespace

import numpy as np
import pytest
from transformers import PreTrainedTokenizerFast

from logitd._interface.texts import Chat
from logitd._protocol.errors import RequestError
from logitd._protocol.warnings import Warnings
from logitd._serving.transcripts import chat_tokens
from logitd._text.chat.template import FIXED_DATE, ChatTemplate
from tests.forms.models import assistant, tool
from tests.forms.test_roles_and_markers import models  # noqa: F401 - a fixture

# ruff: noqa: F811 - the fixture's name
MARK = re.compile(r"\{%(-?)\s*(end)?generation\s*(-?)%\}")
TOOLS = [tool("look", {"at": {"type": "string", "description": "Where."}})]


def user(text):
    return {"role": "user", "content": text}


def result(number, text):
    return {"role": "tool", "tool_call_id": f"call0000{number}", "name": "look", "content": text}


PLAIN = [
    {"role": "system", "content": "NOT_0"},
    *(user("NOT_1 OWN_1"), assistant(content="OWN_1 héllo 雨")),
    *(user("NOT_2"), assistant(content="OWN_2")),
]
CALLING = [
    user("NOT_1"),
    assistant(("look", {"at": "OWN_1"})),
    result(0, "NOT_2"),
    assistant(content="OWN_2"),
]
PARALLEL = [
    user("NOT_1"),
    assistant(("look", {"at": "OWN_1"}), ("look", {"at": "OWN_2"})),
    *(result(0, "NOT_2"), result(1, "NOT_3")),
    assistant(content="OWN_3"),
]


def masked(template, tokenizer, messages, tools=(), first=0):
    model = SimpleNamespace(
        template=template,
        tokenizer=tokenizer,
        max_context=1 << 20,
        refuse_huge=lambda *_: None,
        note_dropped=lambda *_: None,
        embeddable=lambda ids, _: ids,
    )
    return chat_tokens(model, Chat(messages, list(tools), first), None, Warnings())


def runs(tokenizer, tokens):
    return [tokenizer.decode(tokens.ids[start:end]) for start, end in tokens.spans]


def theirs(template, tokenizer, messages, tools):
    """None if the template refuses the chat, or leaves a message out."""
    import tokenizers

    pipeline, source = (
        tokenizers.Tokenizer.from_str(tokenizer.to_json()),
        template.sources["default"],
    )
    reference = PreTrainedTokenizerFast(tokenizer_object=pipeline, **tokenizer.named_tokens)
    try:
        found = reference.apply_chat_template(
            messages,
            tools=tools or None,
            chat_template=source,
            return_dict=True,
            return_assistant_tokens_mask=bool(MARK.search(source)),
            strftime_now=datetime.fromisoformat(FIXED_DATE).strftime,
        )
    except Exception:
        return None
    text = reference.decode(found["input_ids"])
    return (
        found
        if set(re.findall(r"\w{3}_\d", str(messages))) <= set(re.findall(r"\w{3}_\d", text))
        else None
    )


@pytest.mark.parametrize(("messages", "tools"), [(PLAIN, []), (CALLING, TOOLS)])
def test_ids_and_generation_marks_are_those_of_transformers(models, messages, tools):
    compared = marked = 0
    for name, (template, tokenizer, _) in models.items():
        is_ours = tools and template._templates["default"].traits.calls is None
        if is_ours or (found := theirs(template, tokenizer, messages, tools)) is None:
            continue
        tokens = masked(template, tokenizer, messages, tools)
        assert tokenizer.decode(tokens.ids) == tokenizer.decode(found["input_ids"]), name
        assert tokens.ids.tolist() == found["input_ids"], name
        compared += 1
        if any(found.get("assistant_masks", ())):
            assert tokens.mask.tolist() == list(map(bool, found["assistant_masks"])), name
            marked += 1
    assert compared > 30
    assert marked


@pytest.mark.parametrize(("messages", "tools"), [(PLAIN, []), (CALLING, TOOLS), (PARALLEL, TOOLS)])
def test_without_marks_all_of_the_assistants_counts_and_nothing_of_others(models, messages, tools):
    own = [
        text
        for each in messages
        if each["role"] == "assistant"
        for text in re.findall(r"OWN_\d", str(each))
    ]
    checked = 0
    for name, (template, tokenizer, _) in models.items():
        if MARK.search(template.sources["default"]):
            continue
        try:
            counted = runs(tokenizer, masked(template, tokenizer, messages, tools))
        except RequestError:
            continue
        assert re.findall(r"(?:OWN|NOT)_\d", "".join(counted)) == own, name
        assert not re.search(
            r"assistant\n|user|Where\.", "".join(counted).replace("<|user|>", "")
        ), name
        checked += 1
    assert checked > 50


CALL = '<tool_call>\n{"name": "look", "arguments": {"at": "OWN_1"}}\n</tool_call>'


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qwen3", [f"{CALL}<|im_end|>", "OWN_2<|im_end|>"]),
        (
            "llama3_1",
            ['{"name": "look", "parameters": {"at": "OWN_1"}}<|eot_id|>', "OWN_2<|eot_id|>"],
        ),
        (
            "gptoss",
            [
                ' to=functions.look<|channel|>commentary json<|message|>{"at": "OWN_1"}<|call|>',
                "OWN_2<|return|>",
            ],
        ),
        (
            "gemma4_v5",
            [
                '<|tool_call>call:look{at:<|"|>OWN_1<|"|>}<tool_call|><|tool_response>',
                "OWN_2<turn|>",
            ],
        ),
        (
            "mistral_medium_3_5",
            ['[TOOL_CALLS]look[ARGS]{"at": "OWN_1"}<|im_end|>', "OWN_2<|im_end|>"],
        ),
    ],
)
def test_a_turn_is_its_content_its_calls_and_its_end(speakers, name, expected):
    speaker = speakers(name)
    assert (
        runs(speaker.tokenizer, masked(speaker.template, speaker.tokenizer, CALLING, TOOLS))
        == expected
    )


@pytest.mark.parametrize(
    ("turns", "expected"),
    [
        ([assistant(content="")], ["<|im_end|>"]),
        ([assistant(content="a", thought="NOT")], ["a<|im_end|>"]),
        ([assistant(content="a<|im_end|>b")], ["a<|im_end|>b<|im_end|>"]),
        ([assistant(content="<think>\nr\n</think>\n\na")], ["r\n</think>\n\na<|im_end|>"]),
        (
            [
                assistant(content="<think>\nr\n</think>\n\na"),
                user("b<|im_end|>"),
                assistant(content="c"),
            ],
            ["a<|im_end|>", "c<|im_end|>"],
        ),
        (
            [assistant(("look", {"at": "<|im_end|>"}), content="a")],
            ["a\n" + CALL.replace("OWN_1", "<|im_end|>") + "<|im_end|>"],
        ),
    ],
)
def test_reasoning_markers_and_empty_turns(speakers, turns, expected):
    speaker = speakers("qwen3")
    tokens = masked(speaker.template, speaker.tokenizer, [user("q"), *turns], TOOLS)
    assert runs(speaker.tokenizer, tokens) == expected


@pytest.mark.parametrize("marks", [True, False])
def test_after_a_context_only_the_later_turns_count(speakers, sources, marks):
    tokenizer, source = speakers("qwen3").tokenizer, sources["qwen3_training"]
    assert MARK.search(source)
    template = ChatTemplate({"default": source if marks else sources["qwen3"]}, tokenizer)
    whole, later = (masked(template, tokenizer, PLAIN, first=first) for first in (0, 4))
    assert np.array_equal(whole.ids, later.ids)
    assert (len(whole.spans), later.spans) == (2, whole.spans[1:])
