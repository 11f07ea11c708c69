"""Stands in for a model: a real template, on a tiny vocabulary that has every family's markers."""

import json
import os
import re
from collections import defaultdict
from datetime import datetime
from functools import cache
from types import SimpleNamespace

from logitd._protocol.limits import Limits
from logitd._protocol.requests import ChatRequest
from logitd._protocol.validation import parse
from logitd._protocol.warnings import Warnings
from logitd._serving.steering import Steering
from logitd._serving.tools import reply_rules
from logitd._text.chat import jinja
from logitd._text.chat.reply import ReplySplitter
from logitd._text.chat.template import FIXED_DATE, ChatTemplate
from logitd._text.tokenizer.tokenizer import Tokenizer
from tests.support.tiny import VOCAB_SIZE, write_byte_level_tokenizer
from tests.text.templates import QUESTION

FAMILIES = {
    "Hermes": "qwen3",
    "Qwen3-Coder": "qwen3_coder",
    "Qwen3.5": "qwen3_5_think",
    "GLM-4.5": "glm4moe",
    "GLM-4.7": "glm4_7",
    "gpt-oss": "gptoss",
    "Gemma-4": "gemma4_v5",
    "Mistral-list": "list_with_ids",
    "Mistral-ARGS": "mistral_medium_3_5",
    "Llama-3": "llama3_1",
    "LFM2": "lfm2_2_5_v4",
}
# ruff: noqa: SIM905 - a list would take a line for each
ENDS = """<|eot_id|> <|return|> <turn|> <|end_of_text|> </assistant> <seed:eos> [e~[ <|role_end|>
<｜end▁of▁sentence｜> <|message_sep|> <end_of_sentence> <SPECIAL_12> <sep> <|calls|>""".split()
HANDOVERS = ["<|call|>", "<|eom_id|>", "<|observation|>", "<|tool_response>"]
MARKERS = """<think> </think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>
<|start|> <|end|> <|channel|> <|message|> <|constrain|> <|channel> <channel|> <|tool_call> <|"|>
<tool_call|> [TOOL_CALLS] [ARGS] [CALL_ID] [THINK] [/THINK] <|python_tag|> <|tool_call_start|>
<|tool_call_end|> <|tool_call|>""".split()
SIZE = VOCAB_SIZE + len(ENDS + HANDOVERS + MARKERS)

compiled = cache(jinja.compile_template)


def write_tokenizer(folder, markers, **options):
    """Markers are `text`, `added` tokens or `special` ones. Only then is a handover an end."""
    write_byte_level_tokenizer(folder, **options)
    tokens = dict.fromkeys(ENDS, True)
    if markers != "text":
        tokens |= dict.fromkeys(HANDOVERS + MARKERS, markers == "special")
    added = {
        VOCAB_SIZE + number: {"content": text, "special": special}
        for number, (text, special) in enumerate(tokens.items())
    }
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"added_tokens_decoder": added}))
    ends = list(added)[: len(ENDS) + len(HANDOVERS) * (markers == "special")]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))


def vocabulary(folder, markers):
    write_tokenizer(folder, markers)
    tokenizer = Tokenizer.load(folder)
    return tokenizer, Steering(tokenizer, tokenizer.size, Limits())


def tool(name, properties, required=(), strict=False, **keywords):
    parameters = {"type": "object", "properties": properties, "required": [*required]} | keywords
    function = {"name": name, "description": "Does it.", "parameters": parameters, "strict": strict}
    return {"type": "function", "function": function}


def assistant(*calls, content="", thought=None):
    """A message as a template takes it."""
    message = {"role": "assistant", "content": content}
    if calls:
        message["tool_calls"] = [
            {
                "id": f"call0000{n}",
                "type": "function",
                "function": {"name": name, "arguments": given},
            }
            for n, (name, given) in enumerate(calls)
        ]
    return message | dict.fromkeys(["reasoning_content", "thinking"] * bool(thought), thought)


def read(form, chunks):
    """Reasoning, content, and each call's name and the text of its arguments."""
    splitter, texts = ReplySplitter(form), defaultdict(str)
    for piece in [piece for chunk in chunks for piece in splitter.feed(chunk)] + splitter.finish():
        texts[piece.kind, piece.call] += piece.text
    calls = [(texts["name", n], texts["arguments", n]) for n in range(splitter.calls)]
    return texts["reasoning", 0], texts["content", 0], calls


def parsed(form, text):
    thought, content, calls = read(form, [text.encode()])
    return thought, content, [(name, json.loads(arguments)) for name, arguments in calls]


class Speaker:
    def __init__(self, source, tokenizer, steering):
        self.source, self.tokenizer, self.steering = source, tokenizer, steering
        self.template = ChatTemplate({"default": source}, tokenizer)
        self.template._templates["default"]._compiled = compiled(source)  # It is the slow part.

    def ask(self, tools=None, messages=(QUESTION,), thinks=True, **fields):
        """The prompt, and the reply's form and constraint, as the service makes them."""
        kwargs = {"enable_thinking": thinks}
        request = parse(ChatRequest, {"messages": list(messages), "tools": tools, **fields})
        prompt, form = self.template.render(messages, tools=tools, kwargs=kwargs)
        model, warnings = SimpleNamespace(steering=self.steering), Warnings()
        form, constraint = reply_rules(model, request, form, warnings)
        codes = [warning["code"] for warning in warnings.field().get("warnings", [])]
        return SimpleNamespace(prompt=prompt, form=form, constraint=constraint, warnings=codes)

    def renders(self, messages, tools=None, prompt=False):
        """The template alone, with none of the server's help."""
        return compiled(self.source).render(
            messages=messages,
            tools=tools,
            add_generation_prompt=prompt,
            enable_thinking=True,
            strftime_now=datetime.fromisoformat(FIXED_DATE).strftime,
            **self.tokenizer.named_tokens,
        )

    def writes(self, message, tools=None):
        """The reply that the template itself writes, up to the end-of-sequence token."""
        prompt, whole = (
            self.renders([QUESTION], tools, True),
            self.renders([QUESTION, message], tools),
        )
        reply = whole[len(os.path.commonprefix([prompt, whole])) :]  # noqa: RUF071 - no paths
        ends = (self.tokenizer.token_bytes[token].decode() for token in self.tokenizer.eos_ids)
        return re.split("|".join(map(re.escape, ends)), reply)[0]

    def tokens(self, text):
        return [
            self.tokenizer.token_bytes[t] for t in self.tokenizer.encode_fragment(text).tolist()
        ]
