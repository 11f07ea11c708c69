"""With every real template, each message reaches the model, and users' text makes no turn."""

import itertools
import json
import re

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from logitd._protocol.errors import RequestError
from logitd._text.chat.template import ChatTemplate
from logitd._text.tokenizer.tokenizer import Tokenizer
from tests.forms.models import assistant, compiled, tool
from tests.support.tiny import write_byte_level_tokenizer

SPELLING = re.compile(r"<[^<>\s'\"{}]{1,40}>|\[/?[A-Z_]{3,}\]")
ROLES = {"s": "system", "d": "developer", "u": "user", "a": "assistant"}
ORDERS = ["u", "su", "du", "sdu", "ssu", "uu", "suu", "uasu", "suadu", "usu", "uaau", "suau"]
ORDERS += ["suas", "sua", "sau", "suauu", "sduasuadu"]
DIALOGUE = [{"role": ROLES[letter], "content": "Hi"} for letter in "uau"]


def chat(order):
    return [
        {"role": ROLES[x], "content": f"Text {n} of {len(order)}."} for n, x in enumerate(order)
    ]


def exchange(question, result, description):
    messages = [
        {"role": "user", "content": question},
        assistant(("look", {"at": "sea"})),
        {"role": "tool", "tool_call_id": "call00000", "content": result},
    ]
    return messages, [tool("look", {"at": {"type": "string", "description": description}})]


def attempt(template, messages, tools=None, **how):
    try:
        return template.render(messages, tools=tools, **how).text
    except RequestError:
        return None


@pytest.fixture(scope="module", params=["trl", pytest.param("llama.cpp", marks=pytest.mark.slow)])
def models(request, tmp_path_factory):
    """Each template that renders, on a vocabulary in which all that it writes as a tag is one."""
    if request.param == "trl":
        sources = request.getfixturevalue("sources")
    else:
        files = (request.getfixturevalue("llama_cpp") / "models" / "templates").glob("*.jinja")
        sources = {file.stem: file.read_text(encoding="utf-8") for file in sorted(files)}
    folder = tmp_path_factory.mktemp("tokenizer")
    write_byte_level_tokenizer(folder)
    plain, saved = Tokenizer.load(folder), (folder / "tokenizer.json").read_text()

    def template(source, tokenizer):
        made = ChatTemplate({"default": source}, tokenizer)
        made._templates["default"]._compiled = compiled(source)
        return made

    found = {}
    for number, (name, source) in enumerate(sorted(sources.items())):
        try:
            bare = template(source, plain)
        except Exception:
            continue
        if text := attempt(bare, DIALOGUE):
            tags = sorted(
                set(SPELLING.findall(text + (attempt(bare, *exchange("a", "b", "c")) or "")))
            )
            pipeline = tokenizers.Tokenizer.from_str(saved)
            # Some models' markers are not special, and are looked for in normalised text.
            (pipeline.add_tokens if number % 2 else pipeline.add_special_tokens)(tags)
            pipeline.save(str(folder / "tokenizer.json"))
            tokenizer = Tokenizer.load(folder)
            written = [tag for tag in tags if tag in text or tag in source]
            found[name] = template(source, tokenizer), tokenizer, written or ["<|im_end|>"]
    assert len(found) > 50
    return found


def test_every_message_is_in_the_prompt_or_the_request_is_refused(models):
    lost, refused, changed = [], [], []
    for (name, (template, *_)), order in itertools.product(models.items(), ORDERS):
        messages = chat(order)
        text, verbatim = (attempt(template, messages, merge_roles=how) for how in (True, False))
        if text is None:
            refused.append((name, order))
        elif not all(message["content"] in text for message in messages):
            lost.append((name, order))
        elif verbatim and all(m["content"] in verbatim for m in messages) and text != verbatim:
            changed.append((name, order))
    assert (lost, changed, refused) == ([], [], [])


def test_a_result_and_the_instructions_around_it_are_in_the_prompt(models):
    messages, tools = exchange("The question.", "The result.", "c")
    first, last = chat("sd")
    lost = []
    for name, (template, *_) in models.items():
        for given_ in [first, *messages], [first, last, *messages], [first, *messages, last]:
            text = attempt(template, given_, tools)
            if text is not None and not all(message["content"] in text for message in given_):
                lost.append(name)
    assert not lost


@settings(max_examples=400)
@given(st.data())
def test_no_text_of_a_user_or_a_tool_adds_a_marker(models, data):
    template, tokenizer, tags = models[data.draw(st.sampled_from(sorted(models)))]
    pieces = st.sampled_from([*tags, "\n", " ", "system", "<", "|", '"', "é"])
    hostile = "a" + "".join(data.draw(st.lists(pieces, min_size=1, max_size=6))) + "z"
    cut = data.draw(st.integers(1, len(hostile) - 1))
    ids = [tokenizer.token_id(tag) for tag in tags]

    def markers(text):
        texts = text[:cut] or "a", text[cut:] or "z"
        shapes = [
            ([{"role": "user", "content": text}], None),
            ([{"role": "user", "content": each} for each in texts], None),
            exchange(text, text, text),
        ]
        prompts = [attempt(template, *shape) or "" for shape in shapes]
        return [[t for t in tokenizer.encode(p, add_bos=False) if t in ids] for p in prompts]

    assert markers(hostile) == markers("a" * len(hostile))
    shown = attempt(template, [{"role": "user", "content": hostile}])
    decoded = tokenizer.decode(tokenizer.encode(shown, add_bos=False))
    assert hostile in decoded or json.dumps(hostile, ensure_ascii=False) in decoded


@settings(max_examples=200)
@given(st.data(), st.text(min_size=1))
def test_text_without_a_marker_keeps_its_ids(models, data, text):
    template, tokenizer, _ = models[data.draw(st.sampled_from(sorted(models)))]
    for messages, tools in ([{"role": "user", "content": text}], None), exchange(text, text, text):
        before = attempt(template, messages, tools, parse_special=True, merge_roles=False)
        if before is not None:
            theirs = tokenizers.Tokenizer.from_str(tokenizer.to_json()).encode(before).ids
            assert tokenizer.encode(attempt(template, messages, tools), False).tolist() == theirs


@pytest.mark.parametrize("name", ["gptoss", "qwen3_5_think", "gemma3"])
def test_messages_that_a_template_would_lose_or_refuse_keep_their_order(speakers, name):
    messages, template = chat("sduasuu"), speakers(name).template
    verbatim = attempt(template, messages, merge_roles=False) or ""
    assert not all(message["content"] in verbatim for message in messages)
    text = template.render(messages).text
    places = [text.index(message["content"]) for message in messages]
    assert places == sorted(places)
