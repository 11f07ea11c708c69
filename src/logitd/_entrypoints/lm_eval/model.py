"""`--model logitd` for lm-evaluation-harness. It keeps the conventions of `--model hf`."""

import logging
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, Self, TypeVar

import jinja2
import numpy as np
import tokenizers
from lm_eval import utils
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models import utils as conventions
from tqdm import tqdm
from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerFast

from logitd._entrypoints.lm_eval.options import read_options
from logitd._entrypoints.lm_eval.sampling import SamplingFields
from logitd._interface.service import Call, Json, Passage, Route
from logitd._models.loading.checkpoint import Checkpoint
from logitd._models.loading.locate import AdaptedCheckpoint, load_text, locate
from logitd._opening import open_service
from logitd._protocol.errors import LoadError, RequestError
from logitd._text.files import read_settings
from logitd._text.tokenizer.vocabulary import describe_dropped

_log = logging.getLogger("logitd")
Result = TypeVar("Result")

# Passages go in prefix order, so the cache carries all sharing from one portion to the next.
_PORTION = 128
_GENERATIONS_AT_ONCE = 64


@register_model("logitd")
class LogitdLM(TemplateLM):  # type: ignore[misc]
    def __init__(
        self,
        pretrained: str | None = None,
        *,
        max_length: int | None = None,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        think_end_token: str | int | None = None,
        enable_thinking: bool | None = None,
        chat_template_args: Mapping[str, Any] | None = None,
        seed: int | None = None,
        **model_options: Any,
    ) -> None:
        super().__init__()
        options = read_options(pretrained, model_options)
        self._service = open_service(options)
        self.close = weakref.finalize(self, self._service.close)

        checkpoint = locate(options.model, options.revision)
        encoder, template = load_text(checkpoint, options.tokenizer, options.trust_remote_code)
        self._encoder = encoder
        how = {"trust_remote_code": options.trust_remote_code}
        # The harness wants transformers' tokenizer, but its ids may not be tokenizer.json's.
        if encoder.folder:
            self.tokenizer = AutoTokenizer.from_pretrained(encoder.folder, **how)
        else:
            pipeline = tokenizers.Tokenizer.from_str(encoder.to_json())
            self.tokenizer = PreTrainedTokenizerFast(
                tokenizer_object=pipeline, **encoder.named_tokens
            )
        self.tokenizer.chat_template = self.tokenizer.chat_template or template.sources.get(
            "default"
        )
        self._bos = encoder.start_ids if encoder.adds_bos else []
        if add_bos_token is not None:
            self._bos = [encoder.bos_id] if add_bos_token and encoder.bos_id is not None else []
        choices = prefix_token_id, self.tokenizer.bos_token_id, self.eot_token_id
        self._prefix_token_id: int = next((token for token in choices if token is not None), 0)
        self._prefix_text = self.tokenizer.decode(self._prefix_token_id)

        context = self._service.full_context
        assert context is not None
        if max_length is not None and not (type(max_length) is int and 0 < max_length <= context):
            raise LoadError(f"max_length should be from 1 to {context}, not {max_length!r}.")
        generation: Json = {}
        if isinstance(checkpoint, AdaptedCheckpoint):
            checkpoint = checkpoint.base
        if isinstance(checkpoint, Checkpoint):
            config = AutoConfig.from_pretrained(checkpoint.folder, **how)
            context = min(conventions.resolve_max_length(config, self.tokenizer), context)
            generation = read_settings(checkpoint.folder / "generation_config.json")
        self.max_length = max_length or context

        self._sampling = SamplingFields(generation, seed)
        self._think_end_token = think_end_token
        self._template_arguments = dict(chat_template_args or {})
        if enable_thinking is not None:
            self._template_arguments["enable_thinking"] = enable_thinking

    @classmethod
    def create_from_arg_obj(cls, arg_dict: Json, additional_config: Json | None = None) -> Self:
        # The engine sizes its own batches. And the harness says "cuda:0" when the user says
        # nothing, on any machine; we take that GPU anyway if it exists.
        device = (additional_config or {}).get("device")
        arguments = {"device": None if device == "cuda:0" else device} | arg_dict
        return cls(**{k: v for k, v in arguments.items() if not k.endswith("batch_size")})

    @classmethod
    def create_from_arg_string(cls, arg_string: str, additional_config: Json | None = None) -> Self:
        return cls.create_from_arg_obj(
            utils.simple_parse_args_string(arg_string), additional_config
        )

    def get_model_info(self) -> Json:
        """Gives the fields to add to the harness's results file."""
        return {
            "system_fingerprint": self._service.fingerprint,
            "sampling_seed": self._sampling.seed,
        }

    @property
    def eot_token_id(self) -> int | None:
        token: int | None = self.tokenizer.eos_token_id
        return token

    @property
    def prefix_token_id(self) -> int:
        return self._prefix_token_id

    @property
    def tokenizer_name(self) -> str:
        options = self._service.options
        return str(options.tokenizer or options.model).replace("/", "__")

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(self._prefix_text)
        ids: list[int] = self._encoder.encode(string, add_bos=False).tolist()
        for character in self._encoder.dropped(string).characters:
            utils.warning_once(_log, describe_dropped(character))
        return self._bos + ids if add_special_tokens else ids

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        def render(messages: list[dict[str, str]]) -> str:
            text: str = self.tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=not add_generation_prompt,
                **self._template_arguments,
            )
            return text

        try:
            return render(chat_history)
        except jinja2.TemplateError as error:
            utils.warning_once(
                _log, "Leaving out the system message: the template says %r.", str(error)
            )
            return render([message for message in chat_history if message["role"] != "system"])

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        before, after = super()._encode_pair(context, continuation)
        # `hf` stops with an assertion where the context's last token swallows the continuation.
        return before, after or self.tok_encode(continuation, add_special_tokens=False)

    def _loglikelihood_tokens(
        self,
        requests: Sequence[tuple[tuple[str, str], list[int], list[int]]],
        disable_tqdm: bool = False,
    ) -> list[tuple[float, bool]]:
        scored = [number for number, (_, _, after) in enumerate(requests) if after]
        passages = [self._passage(*requests[number][1:]) for number in scored]
        cut = sum(len(before) + len(after) > self.max_length + 1 for _, before, after in requests)
        self._warn_of_truncation(cut, len(requests))
        if len(scored) < len(requests):
            _log.warning(
                "%d of %d continuations are empty. Each has the loglikelihood 0, the highest.",
                *(len(requests) - len(scored), len(requests)),
            )
        answers = [(0.0, True)] * len(requests)
        for place, answer in self._score(passages, disable_tqdm):
            answers[scored[place]] = answer
            self.cache_hook.add_partial("loglikelihood", requests[scored[place]][0], answer)
        return answers

    def loglikelihood_rolling(
        self, requests: Sequence[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        owners, passages = [], []
        for owner, request in enumerate(requests):
            tokens = self.tok_encode(request.args[0])
            windows = utils.get_rolling_token_windows(
                tokens, self.prefix_token_id, self.max_length, 1
            )
            for window in windows:
                owners.append(owner)
                passages.append(self._passage(*utils.make_disjoint_window(window)))
        totals = [0.0] * len(requests)
        for number, (logprob, _) in sorted(self._score(passages, disable_tqdm)):
            totals[owners[number]] += logprob
        for request, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return totals

    def generate_until(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[str]:
        prompts = [self.tok_encode(each.args[0]) or [self.prefix_token_id] for each in requests]
        bodies = [self._body(p, each.args[1]) for p, each in zip(prompts, requests, strict=True)]
        cut = sum(len(body["prompt"]) < len(p) for body, p in zip(bodies, prompts, strict=True))
        self._warn_of_truncation(cut, len(requests))
        self._check_cache(len(body["prompt"]) + body["max_tokens"] for body in bodies)

        order = sorted(range(len(bodies)), key=lambda number: bodies[number]["prompt"])
        calls = (self._service.submit(Route.COMPLETIONS, bodies[number]) for number in order)
        replies = tqdm(
            _results(calls, _GENERATIONS_AT_ONCE), "Generating", len(order), disable=disable_tqdm
        )
        texts = [""] * len(requests)
        for number, reply in zip(order, replies, strict=True):
            texts[number] = self._answer(reply["choices"][0]["token_ids"], bodies[number]["stop"])
            self.cache_hook.add_partial("generate_until", requests[number].args, texts[number])
        return texts

    def _passage(self, context: list[int], continuation: list[int]) -> Passage:
        if len(continuation) > self.max_length:
            raise RequestError(
                f"A continuation has {len(continuation)} tokens, and it may have at most "
                f"{self.max_length} (max_length)."
            )
        whole = (context or [self.prefix_token_id]) + continuation
        tokens = np.array(whole[-(self.max_length + 1) :], np.int32)
        return Passage(tokens, len(tokens) - len(continuation))

    def _score(
        self, passages: Sequence[Passage], quiet: bool
    ) -> Iterator[tuple[int, tuple[float, bool]]]:
        """Each passage's number, its logprob and whether it is greedy, in no useful order."""
        self._check_cache(len(passage.tokens) - 1 for passage in passages)
        order = sorted(range(len(passages)), key=lambda number: passages[number].tokens.tobytes())
        calls = (
            self._service.score([passages[n] for n in order[first : first + _PORTION]], 1)
            for first in range(0, len(order), _PORTION)
        )
        results = (scores for portion in _results(calls, 2) for scores in portion)
        for number, scores in zip(
            order, tqdm(results, "Scoring", len(order), disable=quiet), strict=True
        ):
            tokens, start = passages[number]
            greedy = np.array_equal(scores.top_ids[:, 0], tokens[start:])
            yield number, (float(scores.logprobs.sum(dtype=np.float64)), greedy)

    def _body(self, prompt: list[int], given: Json) -> Json:
        arguments = dict(conventions.normalize_gen_kwargs(given))
        max_tokens = arguments.pop("max_gen_toks")
        if max_tokens >= self.max_length:
            raise RequestError(
                f"max_gen_toks is {max_tokens}, which leaves no room for a prompt in "
                f"{self.max_length} tokens (max_length)."
            )
        prompt = prompt[max_tokens - self.max_length :]
        stop = [text for text in (*arguments.pop("until"), self.tokenizer.eos_token) if text]
        return self._sampling.fields(prompt, arguments) | {
            "prompt": prompt,
            "max_tokens": max_tokens,
            "stop": stop,
            "return_token_ids": True,
        }

    def _answer(self, tokens: list[int], stop: list[str]) -> str:
        """Decodes an answer as `hf` does, with no special tokens or leading space."""
        marker = self._think_end_token
        if isinstance(marker, int):
            ends = [place + 1 for place, token in enumerate(tokens) if token == marker]
            text = self.tokenizer.decode(tokens[max(ends, default=0) :], skip_special_tokens=True)
            return str(conventions.postprocess_generated_text(text.lstrip(), stop, None))
        text = self.tokenizer.decode(tokens, skip_special_tokens=True)
        return str(conventions.postprocess_generated_text(text, stop, marker))

    def _check_cache(self, lengths: Iterable[int]) -> None:
        """Stops where a small cache would cut a request, so that memory never changes a score."""
        needed, held = max(lengths, default=0), self._service.max_context
        if held is not None and needed > held:
            raise LoadError(
                f"A request needs {needed:,} tokens, and the cache holds {held:,}. Raise "
                "--cache-memory, which is cache_memory in --model_args. Or add "
                f"max_length={held} there, which cuts requests and changes the scores."
            )

    def _warn_of_truncation(self, cut: int, total: int) -> None:
        if cut:
            _log.warning(
                "%d of %d requests do not fit in %d tokens (max_length). As is the harness's "
                "convention, their contexts lose tokens from the left.",
                *(cut, total, self.max_length),
            )


def _results(calls: Iterable[Call[Result]], at_once: int) -> Iterator[Result]:
    """Yields results in order, while later calls already run. Leaving early cancels those."""
    waiting = iter(calls)
    running = deque[Call[Result]]()
    try:
        while True:
            running.extend(islice(waiting, at_once - len(running)))
            if not running:
                return
            yield running[0].result()
            running.popleft()
    finally:
        for call in running:
            call.cancel()
