"""The bodies and replies of the routes for ranks, embeddings, classes and hidden states."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from logitd._protocol import fields
from logitd._protocol.errors import RequestError
from logitd._protocol.replies import Envelope, Reply
from logitd._protocol.requests import Conversation, Count, Positive, Request
from logitd._protocol.validation import Items, checked, invalid, shown

_PARSE_SPECIAL = "Read markers such as `<|im_end|>` in the texts as tokens."


def _document(value: object) -> str:
    text = value["text"] if isinstance(value, dict) and value.keys() == {"text"} else value
    if not isinstance(text, str):
        raise invalid(f'should be a string, or an object with only a "text", not {shown(value)}')
    if not text:
        raise invalid("should not be empty")
    return text


class RerankRequest(Request):
    advice: ClassVar = {
        "top_k": "Use `top_n`.",
        "texts": "Use `documents`.",
        "truncate_prompt_tokens": "Use `max_tokens_per_doc`.",
        "rank_fields": "Send each document as one string.",
    }

    query: str = Field(min_length=1)
    documents: Annotated[
        Items[Annotated[str, checked(_document, str | dict[str, str])]], Field(min_length=1)
    ]
    top_n: Count = Field(0, description="How many of the best to return. 0 is all.")
    return_documents: bool = True
    max_tokens_per_doc: Positive | None = Field(None, description="Longer documents are cut.")
    instruction: str | None = Field(None, description="What makes a document relevant.")
    parse_special: bool = Field(False, description=_PARSE_SPECIAL)


class EmbeddingRequest(Request):
    advice: ClassVar = dict.fromkeys(("input_type", "task"), "Use `prompt_name`.")

    input: fields.Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Positive | None = Field(None, description="Keep only so many, from the first.")
    prompt_name: str | None = Field(None, description="One of the model's own, such as `query`.")
    parse_special: bool = Field(False, description=_PARSE_SPECIAL)


class ClassifyRequest(Conversation):
    input: fields.Prompts | None = None

    @model_validator(mode="after")
    def _check_classify(self) -> Self:
        if (self.input is None) == (self.messages is None):
            raise RequestError("Send either `input` or `messages`.", "input")
        of_chats = Conversation.model_fields.keys() - Request.model_fields.keys()
        for name in sorted(self.model_fields_set & of_chats - {"parse_special"}):
            if self.input is not None:
                raise RequestError(f"`{name}` needs `messages`, not `input`.", name)
        return self


class HiddenStatesRequest(Request):
    input: fields.Prompts
    layers: Annotated[Items[int], Field(min_length=1, max_length=1024)] = Field(
        [-1], description="0 is the embedding, and -1 the final norm's output."
    )
    pool: Literal["mean", "last"] | None = None


class RankedText(Reply):
    text: str


class RankedDocument(Reply):
    index: int
    relevance_score: float = Field(description="From 0 to 1, or for a cosine, from -1.")
    logit: float | None = Field(None, description="A reranker's score before the sigmoid.")
    logprob: float | None = Field(None, description="By likelihood: the query's.")
    document: RankedText | None = None


class Ranking(Envelope):
    """The reply of `/v1/rerank`."""

    method: Literal["answers", "classifier", "cosine", "likelihood"]
    results: list[RankedDocument] = Field(description="The most relevant first.")


class Embedding(Reply):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class Embeddings(Envelope):
    data: list[Embedding]


class ClassifiedInput(Reply):
    index: int
    label: str
    probs: list[float] | None = Field(description="Null for a regression with several outputs.")
    logits: list[float]
    num_classes: int


class ClassifiedInputs(Envelope):
    labels: list[str]
    data: list[ClassifiedInput]


class InputStates(Reply):
    index: int
    hidden_states: list[Any] = Field(description="Layers x tokens x width, or layers x width.")


class InputsStates(Envelope):
    data: list[InputStates]


HeadRequest = RerankRequest | EmbeddingRequest | ClassifyRequest | HiddenStatesRequest
