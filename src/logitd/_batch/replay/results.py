"""What a replay's result takes from the reply of any route."""

from logitd._interface.service import Json
from logitd._protocol import replies
from logitd._protocol.decisions import Decision
from logitd._protocol.responses.reply import Response

# A result has its own names for these, or no use for them.
_ENVELOPE = {
    *("id", "object", "created", "created_at", "model", "status"),
    *("system_fingerprint", "usage", "warnings"),
}


def _carried_fields() -> list[str]:
    """What our replies say. A remote engine's own additions may differ from run to run."""
    kinds = replies.Completion, replies.ChatCompletion, replies.Loglikelihood, Response, Decision
    names = ["choices", "output", "answers", "seed", "sampler_logs", "sampler_result"]
    names += (name for kind in kinds for name in kind.model_fields if name not in _ENVELOPE)
    # A response has no choices, and gives what its one choice has at the top.
    of_choice = "score", "token_logprobs", "probability", "logprob", "stop_reason"
    return list(dict.fromkeys([*names, *of_choice, "method", "results", "labels", "data"]))


CARRIED_FIELDS = _carried_fields()


def reply_in(result: Json) -> Json:
    """The part of a result that has its choices and warnings."""
    return (result.get("response") or {}).get("body") or result


def status_of(result: Json) -> int:
    return int((result.get("response") or {}).get("status_code") or result.get("status", 200))


def token_counts(reply: Json) -> tuple[int, int, int]:
    """Prompt, completion and reused tokens. A remote engine may leave any of them out."""
    usage = reply.get("usage") or {}
    if "input_tokens" in usage:
        reused = usage.get("input_tokens_details", {}).get("cached_tokens", 0)
        return usage["input_tokens"], usage["output_tokens"], reused
    reused = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    return usage.get("prompt_tokens") or 0, usage.get("completion_tokens") or 0, reused or 0


def timeless(reply: Json, tag: str) -> Json:
    """The reply, less all that differs from run to run."""
    reply = dict(reply)
    # The clients of responses and decisions require these fields, so they stay, as zeros.
    if details := (reply.get("usage") or {}).get("input_tokens_details"):
        reply["usage"] = reply["usage"] | {"input_tokens_details": dict.fromkeys(details, 0)}
    if reply.get("object") == "response":
        moments = {"created_at": 0, "completed_at": reply["completed_at"] and 0}
        return reply | {"id": f"resp_{tag}", **moments}
    if "id" in reply:
        reply |= {"id": f"{str(reply['id']).partition('-')[0]}-{tag}", "created": 0}
    if usage := reply.get("usage"):
        reply["usage"] = {name: usage[name] for name in usage if name != "prompt_tokens_details"}
    return reply
