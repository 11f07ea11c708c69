"""Reads a line of results for `diff`: what to call it, its winner, and the fields that count."""

import math
from pathlib import PurePath
from typing import NamedTuple

from logitd._interface.service import Json
from logitd._protocol import wire

# Only at the top of a line or of its reply. Further down, such a name may be a token's.
_IGNORED = {
    *("id", "custom_id", "line"),  # They match the lines. The `id` of a reply is generated.
    *("created", "created_at", "completed_at", "ttft_ms", "total_ms", "decode_tps", "timings"),
    *("usage", "prompt_tokens", "completion_tokens", "prefix_reuse_tokens"),
    *("system_fingerprint", "file", "model", "warnings"),
}


class Result(NamedTuple):
    label: Json
    """`{"id": ...}`, or else `{"line": ...}`."""
    fields: Json
    outcome: str
    """How it failed, or what it has. It completes a sentence that starts with the file."""
    winner: str | None = None
    has_logprobs: bool = False

    @property
    def failed(self) -> bool:
        return self.outcome.startswith("failed")


def read_result(line: Json, number: int) -> Result | None:
    """None if no command of ours writes such a line."""
    try:
        return _read_result(line, number)
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
        return None


def _read_result(line: Json, number: int) -> Result | None:
    name = line.get("custom_id" if "custom_id" in line else "id")
    if isinstance(name, str) and name == line.get("file"):
        name = PurePath(name).name
    label = {"line": line.get("line", number)} if name is None else {"id": name}
    is_batch = "custom_id" in line and isinstance(line.get("response"), dict)
    given = _unwrapped(line) if is_batch else line
    fields = {key: value for key, value in given.items() if key not in _IGNORED}

    if fields.get("error") is not None:
        how = " ".join(str(fields[key]) for key in ("status", "code") if key in fields)
        return Result(label, fields, f"failed ({how})" if how else "failed")
    # A table's rows come first, as the user's own columns may have any of the names below.
    if "label" in line and line.keys() & {"coverage", "logits"}:
        return Result(label, fields, "has a label", repr(line["label"]), True)
    if line.keys() & {"logprob", "perplexity"} and "streamed" not in line:
        return Result(label, fields, "has scores", None, bool(line.get("logprob")))
    if "choices" in fields:
        return _read_choices(label, fields)
    if "output" in fields:
        items = fields["output"] = [_without(item, "id", "call_id") for item in fields["output"]]
        parts = [part for item in items for part in item.get("content", ())]
        has_logprobs = any(any(_logprobs(each)) for each in (fields, *parts))
        return Result(label, fields, "has a response", None, has_logprobs)
    if "answers" in fields:
        return _read_answers(label, fields)
    if "results" in fields and "method" in fields:
        return _read_ranking(label, fields)
    if "data" in fields and (is_batch or "streamed" in line):
        winners = [repr(each["label"]) for each in fields["data"] if "label" in each]
        return Result(label, fields, "has data", ", ".join(winners) or None)
    return Result(label, fields, "succeeded") if is_batch else None


def _read_ranking(label: Json, fields: Json) -> Result:
    winner = f"document {fields['results'][0]['index']}"
    # Near ties may swap places within a tolerance.
    fields["results"] = sorted(fields["results"], key=lambda result: result["index"])
    return Result(label, fields, "has a ranking", winner)


def _unwrapped(line: Json) -> Json:
    """A Batch line's fields, where a line of our own has them."""
    status, body = line["response"]["status_code"], line["response"]["body"]
    if status != 200:
        body = _without(body["error"], "message") | {"error": body["error"]["message"]}
        body["status"] = status
    # A response repeats its request's `metadata`, and the line may have its own.
    own = {"body_metadata" if key == "metadata" else key: value for key, value in body.items()}
    return _without(line, "response", "error") | own


def _read_choices(label: Json, fields: Json) -> Result:
    choices = fields["choices"] = list(map(_without_call_ids, fields["choices"]))
    logprobs, winner = list(map(_logprobs, choices)), None
    enumerated = any("logprob" in each and "tokens" not in each for each in choices)
    if enumerated:  # They are listed best first, so a place says nothing.
        winner = wire.dumps(choices[0].get("message") or choices[0]["text"]).decode()
    elif len(choices) > 1 and all(logprobs):
        totals = list(map(math.fsum, logprobs))
        winner = f"choice {totals.index(max(totals))}"
    of_prompt = any(any((each.get("prompt_logprobs") or ())[1:]) for each in (fields, *choices))
    has_logprobs = any(map(any, logprobs)) or enumerated or of_prompt
    return Result(label, fields, "has choices", winner, has_logprobs)


def _logprobs(choice: Json) -> list[float]:
    """Those of its own tokens, in any route's shape."""
    given = choice if "token_logprobs" in choice else choice.get("logprobs") or {}
    if "token_logprobs" in given:
        return [float(value or 0) for value in given["token_logprobs"] or ()]
    parts = given.values() if isinstance(given, dict) else [given]
    return [float(entry["logprob"] or 0) for part in parts for entry in part or ()]


def _read_answers(label: Json, fields: Json) -> Result:
    given, answers, winners = fields["answers"], [], []
    for answer in given.values() if isinstance(given, dict) else given:
        odds = answer.get("probabilities")
        if odds is None:
            true = answer["probability" if "probability" in answer else "noul"]
            odds = {"true": true, "false": 1 - true}
            # Near 1, it is the log of the other option that moves.
            answers.append(answer | {"probabilities": _without(odds, "true")})
        else:
            answers.append(answer)
        if isinstance(odds, list):
            odds = {wire.dumps(option["value"]).decode(): option["probability"] for option in odds}
        winners.append(max(sorted(odds), key=odds.__getitem__))
    fields["answers"] = dict(zip(given, answers, strict=True)) if type(given) is dict else answers
    return Result(label, fields, "has answers", ", ".join(winners), True)


def _without_call_ids(choice: Json) -> Json:
    message = choice.get("message") or {}
    if not (calls := message.get("tool_calls")):
        return choice
    return choice | {"message": message | {"tool_calls": [_without(call, "id") for call in calls]}}


def _without(fields: Json, *names: str) -> Json:
    return {name: value for name, value in fields.items() if name not in names}
