"""The rules of a Responses stream, and the openai client's types as their judge."""

import json
import re

from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

ENDLESS_RESPONSE = {"input": "The sea", "max_output_tokens": 190_000, "ignore_eos": True}

_EVENT = TypeAdapter(ResponseStreamEvent)
_TEXT = r"content_part.added (?:{0}.delta )*{0}.done content_part.done "
_CALL = r"(?:function_call_arguments.delta )*function_call_arguments.done "
_CUSTOM = r"custom_tool_call_input.delta custom_tool_call_input.done "
_BODY = "|".join([_TEXT.format("output_text"), _TEXT.format("reasoning_text"), _CALL, _CUSTOM])
_BEGUN = r"(?:output_item.added (?:content_part.added )?(?:\w+.delta )*)?"
_ORDER = re.compile(
    rf"created in_progress (?:output_item.added (?:{_BODY})output_item.done )*"
    rf"(?:completed|incomplete|{_BEGUN}error failed)"
)


def named_events_of(data: bytes):
    """The payloads of a whole stream, in which each event is named after its type."""
    *events, rest = [event.split(b"\n") for event in data.split(b"\n\n")]
    assert rest == [b""]
    payloads = [json.loads(data.removeprefix(b"data: ")) for _, data in events]
    assert [name.decode() for name, _ in events] == [f"event: {each['type']}" for each in payloads]
    return payloads


def checked_stream(events):
    """The final response, once the events are known to add up to it."""
    for event in events:
        _EVENT.validate_python(event)
    kinds = " ".join(event["type"].removeprefix("response.") for event in events)
    assert _ORDER.fullmatch(kinds), kinds
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    first, response = events[0]["response"], events[-1]["response"]
    assert (first["id"], first["status"], first["output"]) == (response["id"], "in_progress", [])
    assert events[-1]["type"] == f"response.{response['status']}"

    items = response["output"]
    assert len({item["id"] for item in items}) == len(items) == kinds.count("output_item.added")
    for index, item in enumerate(items):
        added, *rest = [event for event in events if event.get("output_index") == index]
        assert (added["item"]["id"], added["item"]["status"]) == (item["id"], "in_progress")
        assert not any(added["item"].get(name) for name in ("content", "arguments", "input"))
        deltas = [event for event in rest if "delta" in event]
        (part,) = item.get("content") or [{"text": item.get("arguments", item.get("input"))}]
        assert "".join(event["delta"] for event in deltas) == part["text"]
        entries = [entry for event in deltas for entry in event.get("logprobs", ())]
        assert entries == part.get("logprobs", [])
        for event in rest:
            assert event.get("item", item) == item
            assert event.get("item_id", item["id"]) == item["id"]
            for name in "text", "arguments", "input":
                assert event.get(name, part["text"]) == part["text"]
    return response


def timeless(response):
    usage = response["usage"] | {"input_tokens_details": None}
    return response | dict.fromkeys(("id", "created_at", "completed_at")) | {"usage": usage}
