"""`/v1/loglikelihood` for an engine that lacks the route but scores prompts under `echo`."""

import math

from logitd._interface.service import Json
from logitd._protocol.fields import TextOrIds
from logitd._protocol.requests import LoglikelihoodRequest
from logitd._protocol.warnings import Warnings
from logitd._remote.outgoing import needs_logits
from logitd._scoring.coverage import add_probabilities, overlap, warn_of_duplicates


def as_completion(request: LoglikelihoodRequest) -> Json:
    """Scores the context alone, which shows where it ends, and then with each continuation."""
    for name in ("messages", "add_eos", "add_bos", "prefix_token"):
        if getattr(request, name) != LoglikelihoodRequest.model_fields[name].default:
            raise needs_logits(name)
    context, endings = request.prompt, request.continuations or []
    # Whitespace that ends the context belongs to the continuation.
    alone = context.rstrip() if isinstance(context, str) else context
    if not context or not alone:
        raise needs_logits("prompt")
    prompts = [alone, *(_joined(context, ending) for ending in endings)]
    kept = request.model_dump(include={"model", "cache_salt"}, exclude_none=True)
    return kept | {"prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": 0}


def _joined(context: TextOrIds, ending: TextOrIds) -> TextOrIds:
    if isinstance(context, str) and isinstance(ending, str):
        return context + ending
    if isinstance(context, list) and isinstance(ending, list):
        return context + ending
    raise needs_logits("continuations")


def from_completion(request: LoglikelihoodRequest, reply: Json) -> Json:
    context, *wholes = (choice["logprobs"] for choice in reply["choices"])
    start = len(context["tokens"])
    choices = []
    for index, (ending, whole) in enumerate(zip(request.continuations or [], wholes, strict=True)):
        tokens, logprobs = whole["tokens"][start:], whole["token_logprobs"][start:]
        tops = (whole.get("top_logprobs") or [])[start:]
        # Without the tokenizer, a token that spans the join cannot be split.
        if whole["tokens"][:start] != context["tokens"] or not tokens:
            raise needs_logits("continuations")
        if len(tops) != len(tokens) or not all(tops):
            raise needs_logits("logprobs")
        greedy = all(own >= max(top.values()) for own, top in zip(logprobs, tops, strict=True))
        choices.append(
            {
                "index": index,
                "text": ending if isinstance(ending, str) else "".join(tokens),
                "logprob": math.fsum(logprobs),
                "tokens": tokens,
                "token_logprobs": logprobs,
                "is_greedy": greedy,
            }
        )
    warnings = Warnings()
    warnings.extend(reply.get("warnings", ()))
    # Names of parts of characters hide whether one continuation's tokens begin another's.
    unclear = {each["text"] for each in choices if "\ufffd" in "".join(each["tokens"])}
    is_text = isinstance(request.prompt, str)
    if is_text and overlap([{"tokens": text} for text in unclear]):
        raise needs_logits("continuations")
    keyed = list(map(_told_apart, choices, request.continuations or []))
    warn_of_duplicates(keyed, warnings)
    coverage = add_probabilities(keyed)
    for choice, each in zip(choices, keyed, strict=True):
        choice["probability"] = each["probability"]
    own = {"object": "loglikelihood", "choices": choices, "coverage": coverage}
    return reply | own | warnings.field()


def _told_apart(choice: Json, ending: TextOrIds) -> Json:
    """Renames its tokens, since an engine may give all parts of characters one name, U+FFFD."""
    if isinstance(ending, list):
        return choice | {"tokens": list(map(str, ending))}
    names = [name + ending if "\ufffd" in name else name for name in choice["tokens"]]
    return choice | {"tokens": names}
