"""What requests need to know about the loaded model, and the checks of their input against it."""

import random
from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from logitd._arrays import Ids
from logitd._backends.base import Layers
from logitd._engine.budget.account import Account
from logitd._engine.draft_model import DraftModel
from logitd._interface.service import Json
from logitd._interface.vocabulary import Vocabulary
from logitd._models.heads.decision import MARK, SPLIT
from logitd._models.heads.find import HeadWeights, TaskHeads
from logitd._protocol.errors import RequestError, past_context
from logitd._protocol.fields import TextOrIds
from logitd._protocol.limits import Limits
from logitd._protocol.parts import Message
from logitd._protocol.requests import Conversation, PrefixedRequest
from logitd._protocol.validation import shown
from logitd._protocol.warnings import Warnings
from logitd._serving.long_text import TOKENISING_BYTES, encode_long
from logitd._serving.steering import Steering
from logitd._text.chat.template import ChatPrompt, ChatTemplate
from logitd._text.prefix import default_prefix
from logitd._text.stops import ContentFilter
from logitd._text.tokenizer.markers import Markers
from logitd._text.tokenizer.tokenizer import Tokenizer
from logitd._text.tokenizer.vocabulary import describe_dropped

# Ordinary text has three to five. A text this much longer than the context is tried by its start.
_MANY_CHARACTERS_A_TOKEN = 16
_SHORT_TEXT = 65_536
_TEXTS_AT_ONCE = 256
_MOST_NAMED = 8
_LONG_CHAT = 256
# As a Python number, and as JSON.
_LISTED_ID_BYTES = 64


@dataclass(frozen=True, kw_only=True)
class Model:
    name: str
    fingerprint: str
    identity: str
    adapter: int
    """Its number in the backend, or 0 for none."""
    pinned_prefix: int | None
    """The prefix token with which a resumed run began, in place of the default."""
    max_context: int
    full_context: int
    """What `max_context` would be with a large enough cache."""
    limits: Limits
    tokenizer: Tokenizer
    vocabulary: Vocabulary
    template: ChatTemplate
    content_filter: ContentFilter | None
    steering: Steering
    draft_model: DraftModel | None
    layers: Layers
    heads: TaskHeads
    head_weights: HeadWeights
    decision_adapter: int
    """The one that decisions run with."""
    chance: random.Random = field(default_factory=random.Random)
    """For ids and fresh seeds. Asking the system each time would give up the GIL."""

    @cached_property
    def prefix_ids(self) -> list[int]:
        """What a text starts from when no `prefix_token` is given."""
        if self.pinned_prefix is not None:
            return [self.pinned_prefix]
        if prefix := default_prefix(self.tokenizer, self.template):
            return prefix
        raise RequestError(
            "This model has no token that starts or ends a text. Name one in `prefix_token`."
        )

    @cached_property
    def decision_template(self) -> ChatTemplate:
        source = self.heads.decision and self.heads.decision.source
        return ChatTemplate({"default": source}, self.tokenizer) if source else self.template

    @cached_property
    def sentinels(self) -> Markers:
        return Markers([MARK, SPLIT])

    @cached_property
    def own_markers(self) -> Markers:
        """The chat template's markers, and those of the prompts of its other heads."""
        heads = self.heads
        written = f"{heads.decision and heads.decision.source} {heads.pair_prompt}"
        own = [text for text in self.tokenizer.added_ids if text.strip() and text in written]
        sentinels = self.sentinels.spellings if heads.decision else ()
        return Markers([*self.template.markers.spellings, *own, *sentinels])

    def check_predicts_tokens(self) -> None:
        if not (heads := self.heads).predicts_tokens:
            uses = {
                "decide (/v1/decisions)": heads.decision,
                "classify (/v1/classify)": heads.classes,
                "embed (/v1/embeddings)": heads.embedding,
            }
            advice = "".join(f" Use it to {use}." for use, head in uses.items() if head)
            raise RequestError(f"{self.name} has no head that predicts tokens.{advice}", "model")

    def layer_numbers(self, given: Sequence[int], param: str) -> list[int]:
        """Counts from the first, as transformers numbers hidden states."""
        count, width, stream_width, _ = self.layers
        for layer in given:
            if type(layer) is not int or not -count - 1 <= layer <= count:
                raise RequestError(
                    f"`{param}` has {shown(layer)}, and this model's hidden states run from 0 to "
                    f"{count}, or from {-count - 1} to -1.",
                    param,
                )
        numbers = [layer % (count + 1) for layer in given]
        widths = {width if number == count else stream_width for number in numbers}
        if 0 in widths:
            message = "The torch backend does not keep those hidden states. Use --backend cpu."
            raise RequestError(message, param, "unsupported", 501)
        if len(widths) > 1:
            raise RequestError(
                f"This model's last hidden state is narrower than its others, so `{param}` cannot "
                "have both. Ask for them apart.",
                param,
            )
        return numbers

    def lens(self, layer: int | None) -> int:
        """The `lens` of a namespace, for a request's `layer`."""
        number = self.layers.depth if layer is None else self.layer_numbers([layer], "layer")[0]
        return -1 if number == self.layers.depth else number

    def token_ids(self, tokens: Sequence[int | str]) -> Ids:
        """The ids of the labels that a head reads."""
        each = [
            self.tokenizer.encode(t, False).tolist() if isinstance(t, str) else [t] for t in tokens
        ]
        if len({ids[0] for ids in each if len(ids) == 1}) < len(tokens):
            listed = ", ".join(map(shown, tokens[:_MOST_NAMED]))
            message = f"The labels of {self.name} ({listed}) are not distinct single tokens."
            raise RequestError(message, "model")
        return self.ids([ids[0] for ids in each], "model")

    def prompt_ids(
        self, prompt: TextOrIds, request: PrefixedRequest, param: str, warnings: Warnings
    ) -> Ids:
        """Tokenises a prompt after its prefix. It refuses one that is empty or too long."""
        if isinstance(prompt, str):
            ids = self.embeddable(self.tokenizer.encode(prompt, add_bos=False), param)
            self.note_dropped(prompt, warnings)
        else:
            ids = self.ids(prompt, param)
        needs_start = request.add_bos is None and not len(ids)
        if request.prefix_token is not None or request.add_bos or needs_start:
            ids = self.prefixed(ids, request.prefix_token)
        elif request.add_bos is None and isinstance(prompt, str) and self.tokenizer.adds_bos:
            ids = self.tokenizer.with_bos(ids)
        if not len(ids):
            raise RequestError(
                f"`{param}` is empty and gets no BOS, so there is no token to start from.", param
            )
        if len(ids) > self.max_context:
            raise self.too_long(f"`{param}` has {len(ids)} tokens", param)
        return ids

    def tokenized(self, text: str, add_special_tokens: bool, account: Account) -> Json:
        """The reply of `/tokenize`."""
        ids = encode_long(self.tokenizer, text, account).ids
        account.take(_LISTED_ID_BYTES * len(ids))
        if add_special_tokens and self.tokenizer.adds_bos:
            ids = self.tokenizer.with_bos(ids)
        reply = {"tokens": ids.tolist(), "count": len(ids), "max_model_len": self.max_context}
        warnings = Warnings()
        if dropped := self.note_dropped(text, warnings):
            reply["dropped_bytes"] = dropped
        return reply | warnings.field()

    def note_dropped(self, text: str, warnings: Warnings) -> int:
        """Warns of the characters that the vocabulary cannot spell, and counts the bytes lost."""
        dropped = self.tokenizer.dropped(text)
        for character in dropped.characters[:_MOST_NAMED]:
            warnings.add("dropped_characters", describe_dropped(character))
        return dropped.size

    def prefix_field(self, prompts: Sequence[Sized], request: PrefixedRequest) -> Json:
        """Names the prefix token for a reply, if it was asked for or is all of a prompt."""
        if request.prefix_token is not None:
            token = self.prefix_id(request.prefix_token)
        elif request.add_bos or not all(prompts):
            token = self.prefix_ids[0]
        else:
            return {}
        return {"prefix_token": self.vocabulary.names[token], "prefix_token_id": token}

    def prefixed(self, ids: Ids, prefix_token: str | int | None) -> Ids:
        """Puts the prefix before the ids, unless it is a marker that they start with already."""
        prefix = self.prefix_ids if prefix_token is None else [self.prefix_id(prefix_token)]
        is_marker = prefix_token is None or prefix[0] in self.tokenizer.special_ids
        if is_marker and ids[: len(prefix)].tolist() == prefix:
            return ids
        return np.concatenate([np.array(prefix, np.int32), ids])

    def prefix_id(self, given: object) -> int:
        token = self.tokenizer.single_token(given) if isinstance(given, str) else given
        if isinstance(token, bool) or not isinstance(token, int | np.integer):
            raise RequestError(
                "`prefix_token` should be an id or the text of exactly one token, not "
                f"{shown(given)}.",
                "prefix_token",
            )
        self.check_ids([int(token)], "prefix_token")
        return int(token)

    def ids(self, tokens: list[int], param: str) -> Ids:
        self.check_ids(tokens, param)
        return np.array(tokens, np.int32)

    def check_ids(self, tokens: Sequence[int], param: str) -> None:
        for token in (min(tokens), max(tokens)) if tokens else ():
            if not 0 <= token < self.vocabulary.size:
                raise RequestError(
                    f"`{param}` holds the token id {token}, and this model's ids run from 0 to "
                    f"{self.vocabulary.size - 1}.",
                    param,
                )

    def embeddable(self, ids: Ids, param: str) -> Ids:
        """Refuses a tokenizer's added tokens for which the model has no embedding."""
        if self.tokenizer.size > self.vocabulary.size:
            self.check_ids(ids.tolist(), param)
        return ids

    def refuse_huge(self, inputs: Sequence[TextOrIds], param: str) -> None:
        """Refuses input that is plainly too long, without spending seconds to tokenise it."""
        room = self.max_context + 1
        for given in inputs:
            if len(given) <= room:
                continue
            if not isinstance(given, str):
                raise self.too_long(f"`{param}` has {len(given)} tokens", param)
            if len(given) > _SHORT_TEXT and (fewest := self._least_length(given)) > room:
                raise self.too_long(f"`{param}` has at least {fewest} tokens", param)

    def tokenising_size(self, inputs: Sequence[TextOrIds]) -> int:
        """The memory that tokenising the longest takes. A huge text is refused by its start."""
        longest = max([len(given) for given in inputs if isinstance(given, str)], default=0)
        return TOKENISING_BYTES * min(longest, 2 * _MANY_CHARACTERS_A_TOKEN * self.max_context)

    def fewest_tokens(self, inputs: Sequence[TextOrIds], limit: int) -> int:
        """A lower bound on the inputs' tokens in all. It tries no harder than to pass `limit`."""
        texts = [given for given in inputs if isinstance(given, str)]
        fewest = sum(len(given) for given in inputs if not isinstance(given, str))
        # A character has at most four bytes, and the bound is at most a token for every three.
        if fewest + 2 * sum(map(len, texts)) > limit:
            for first in range(0, len(texts), _TEXTS_AT_ONCE):
                fewest += self.tokenizer.fewest_tokens(texts[first : first + _TEXTS_AT_ONCE])
                if fewest > limit:
                    break
        return fewest

    def _least_length(self, text: str) -> int:
        fewest = self.tokenizer.fewest_tokens([text])
        sample = _MANY_CHARACTERS_A_TOKEN * self.max_context
        if fewest <= self.max_context + 1 and len(text) > 2 * sample:
            # Halved, because the rest of the text can change how the start is split.
            return len(self.tokenizer.encode(text[:sample])) // 2
        return fewest

    def too_long(self, what: str, param: str) -> RequestError:
        return past_context(what, param, self.max_context, self.full_context)

    def render(
        self,
        request: Conversation,
        messages: Sequence[Message] | None = None,
        *,
        add_generation_prompt: bool = True,
        merge_roles: bool = True,
        pace: Callable[[], None] | None = None,
    ) -> ChatPrompt:
        """The prompt of a conversation. Given some of its messages, none of them is continued."""
        if not messages:
            add_generation_prompt = request.add_generation_prompt is not False
        return self.template.render(
            [_for_template(message) for message in messages or request.messages or ()],
            tools=tool_definitions(request),
            kwargs=request.chat_template_kwargs,
            reasoning_effort=request.reasoning_effort,
            continue_final_message=False if messages else request.continues,
            add_generation_prompt=add_generation_prompt,
            parse_special=request.parse_special,
            merge_roles=merge_roles,
            pace=pace,
        )

    def refuse_huge_chat(self, messages: Sequence[Message]) -> None:
        """Refuses a chat with plainly too many messages, which could take minutes to render."""
        calls = sum(len(message.tool_calls or ()) for message in messages)
        if len(messages) + calls < _LONG_CHAT:
            return
        answered = min(calls, sum(message.role == "tool" for message in messages))
        texts = [m.content.strip() for m in messages if m.content and m.role != "assistant"]
        fewest = calls - answered + answered * self.template.fewest_tokens_of_a_call
        said = sum(bool(m.content and m.content.strip() and not m.tool_calls) for m in messages)
        fewest += max(said, self.fewest_tokens(texts, self.max_context - fewest))
        if fewest > self.max_context + 1:
            raise self.too_long(f"`messages` has at least {fewest} tokens", "messages")


def tool_definitions(request: Conversation) -> list[Json]:
    return [tool.model_dump(exclude_none=True) for tool in request.tools or ()]


def _for_template(message: Message) -> Json:
    return {
        "role": message.role,
        "content": message.content or message.refusal or "",
        "name": message.name,
        "reasoning_content": message.reasoning_content,
        "tool_calls": [call.model_dump() for call in message.tool_calls or ()],
        "tool_call_id": message.tool_call_id,
    }
