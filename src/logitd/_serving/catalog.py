"""The models that one engine serves: the one that `--model` names, and the adapters beside it."""

import json
from functools import cached_property
from importlib.metadata import version
from typing import NamedTuple

import xxhash

from logitd._backends.base import Backend
from logitd._backends.select import open_backend
from logitd._engine.draft_model import DraftModel
from logitd._interface.options import Options
from logitd._interface.vocabulary import Vocabulary
from logitd._models.heads.find import HeadWeights, TaskHeads, find_heads
from logitd._models.loading.adapter import Adapter
from logitd._models.loading.locate import (
    AdaptedCheckpoint,
    Located,
    adapt,
    load_text,
    locate,
    own_adapter,
)
from logitd._protocol.errors import LoadError
from logitd._serving.decisions.own_form import check_template
from logitd._serving.model import Model
from logitd._serving.steering import Steering
from logitd._text.chat.template import ChatTemplate
from logitd._text.stops import ContentFilter
from logitd._text.tokenizer.tokenizer import Tokenizer
from logitd._version import __version__


class _ModelFiles(NamedTuple):
    name: str
    checkpoint: Located
    adapter: int
    tokenizer: Tokenizer
    template: ChatTemplate
    heads: TaskHeads
    decision_adapter: int


class ModelSources:
    """Finds and checks the models' files, before any weights are read."""

    def __init__(self, options: Options) -> None:
        self._options = options
        phrases = options.content_filter
        self._content_filter = None if phrases is None else ContentFilter.load(phrases)
        main = locate(options.model, options.revision, options.applied_adapter)
        self.base = main.base if isinstance(main, AdaptedCheckpoint) else main
        self.adapters: list[Adapter] = []
        self._found: list[_ModelFiles] = []
        self._add(options.served_name or main.name, main)
        for name, path in options.named_adapters.items():
            if name == self._found[0].name:
                raise LoadError(f"The adapter {path} needs a name of its own, not {name!r}.")
            self._add(name, adapt(main, path))
        self.tokenizer = self._found[0].tokenizer

    def open_backend(self, backend: str, dtype: str | None) -> Backend:
        options = self._options
        return open_backend(
            self.base,
            adapters=self.adapters,
            backend=backend,
            device=options.device,
            dtype=dtype,
            threads=options.threads,
            trust_remote_code=options.trust_remote_code,
        )

    def _add(self, name: str, checkpoint: Located) -> None:
        heads, number = find_heads(checkpoint), 0
        if isinstance(checkpoint, AdaptedCheckpoint):
            self.adapters.append(checkpoint.adapter)
            number = len(self.adapters)
        text = self._text(checkpoint)
        if subfolder := heads.decision and heads.decision.adapter:
            self.adapters.append(own_adapter(checkpoint, subfolder))
        deciding = len(self.adapters) if subfolder else number
        self._found.append(_ModelFiles(name, checkpoint, number, *text, heads, deciding))

    @cached_property
    def _head_weights(self) -> HeadWeights:
        """They are the base's, so all the models share them."""
        return self._found[0].heads.read_weights()

    def _heads_digest(self, files: _ModelFiles) -> list[str]:
        """Nothing for a plain language model."""
        if files.heads == TaskHeads():
            return []
        is_own = files.decision_adapter != files.adapter
        own = [self.adapters[files.decision_adapter - 1].digest] if is_own else []
        return [repr(files.heads), self._head_weights.digest, *own]

    def _text(self, checkpoint: Located) -> tuple[Tokenizer, ChatTemplate]:
        """Loads a tokenizer and a template. Adapters that have the same tokenizer share it."""
        if self._found and not self.adapters[-1].has_text:
            return self._found[0].tokenizer, self._found[0].template
        options = self._options
        tokenizer, template = load_text(checkpoint, options.tokenizer, options.trust_remote_code)
        for earlier in self._found:
            if earlier.tokenizer.digest == tokenizer.digest:
                return earlier.tokenizer, ChatTemplate(template.sources, earlier.tokenizer)
        return tokenizer, template

    def identities(self, arithmetic: str | None, with_heads: bool = True) -> dict[str, str]:
        """Each model's identity by its name, the main one first."""
        options, content_filter = self._options, self._content_filter
        settings = (
            arithmetic,
            content_filter and content_filter.digest,
            dict(options.chat_defaults),
            options.score_completions,
        )
        return {
            files.name: digest(
                *(files.checkpoint.digest, files.tokenizer.digest, files.template.digest),
                *settings,
                *(self._heads_digest(files) if with_heads else ()),
            )
            for files in self._found
        }

    def serve(self, backend: Backend, max_context: int, draft: DraftModel | None) -> list[Model]:
        """Makes the models on a loaded backend, the main one first."""
        options, content_filter = self._options, self._content_filter
        versions = (__version__, version("llguidance"), backend.kernel_version)
        identities = self.identities(backend.numerics.identity)
        models: list[Model] = []
        for name, _, adapter, tokenizer, template, heads, decision_adapter in self._found:
            self._head_weights.check(heads, backend.layers.width, name)
            twin = next((model for model in models if model.tokenizer is tokenizer), None)
            size, limits = backend.vocab_size, options.limits
            model = Model(
                name=name,
                fingerprint="fp_" + digest(identities[name], *versions),
                identity=identities[name],
                adapter=adapter,
                pinned_prefix=options.pinned_prefix,
                max_context=max_context,
                full_context=options.max_context or backend.max_context,
                limits=limits,
                tokenizer=tokenizer,
                template=template,
                content_filter=content_filter,
                steering=twin.steering if twin else Steering(tokenizer, size, limits),
                vocabulary=twin.vocabulary if twin else Vocabulary(tokenizer, size),
                draft_model=draft,
                layers=backend.layers,
                heads=heads,
                head_weights=self._head_weights,
                decision_adapter=decision_adapter,
            )
            check_template(model)
            models.append(model)
        return models


def joint_identity(identities: dict[str, str]) -> str:
    (_, main), *adapters = identities.items()
    return digest(main, dict(adapters)) if adapters else main


def digest(*facts: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(facts, sort_keys=True).encode())
