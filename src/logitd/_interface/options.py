"""How a service is set up. Each `Flag` is also a `LOGITD_*` variable and a keyword of `load`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from logitd._protocol.errors import LoadError
from logitd._protocol.flags import Flag
from logitd._protocol.limits import Limits

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
UNNAMED = ""
"""The name of an adapter that is given none. It is applied to the model itself."""


@dataclass(frozen=True, kw_only=True)
class Options:
    model: Annotated[
        str,
        Flag("A hub id, a folder, a GGUF file, a LoRA adapter, or another server's URL.", "MODEL"),
    ] = DEFAULT_MODEL
    adapter: Annotated[
        Mapping[str, str | Path] | None,
        Flag(
            "Put a LoRA adapter on the model. With NAME, a request's model chooses it. Repeatable.",
            "[NAME=]PATH",
        ),
    ] = None
    tokenizer: Annotated[
        str | Path | None, Flag("Use this tokenizer for the model.", "FOLDER_OR_ID")
    ] = None
    revision: Annotated[str | None, Flag("A branch, tag or commit on the hub.", "REVISION")] = None
    backend: Annotated[Literal["auto", "cpu", "cuda", "torch"], Flag("What runs the model.")] = (
        "auto"
    )
    device: Annotated[str | None, Flag("cpu, cuda, cuda:1, or for torch, mps.", "DEVICE")] = None
    dtype: Annotated[
        str | None, Flag("float32, int16, int8 or bfloat16; on torch, float16 too.", "DTYPE")
    ] = None
    threads: Annotated[int | None, Flag("CPU threads. By default, one a core.", "N")] = None
    cache_memory: Annotated[
        int | None,
        Flag(
            "Memory for cached tokens, such as 512MB. By default, a share of what is free.", "SIZE"
        ),
    ] = None
    max_context: Annotated[int | None, Flag("Use less than the model's context.", "N")] = None
    draft: Annotated[bool, Flag("Guess tokens ahead to decode faster, with the same output.")] = (
        True
    )
    draft_model: Annotated[
        str | Path | None, Flag("A smaller model with the same vocabulary, to guess them.", "DRAFT")
    ] = None
    trust_remote_code: Annotated[bool, Flag("Let code from the model's repository run.")] = False
    content_filter: Annotated[
        Path | None, Flag("Phrases, one a line, that cut generated text short.", "FILE")
    ] = None
    ignore_unknown_fields: Annotated[bool, Flag("Accept request fields that are unknown.")] = False
    limits: Limits = field(default_factory=Limits)

    fair: bool = True
    """Requests take turns in a full cache. A batch runner turns it off, as that recomputes."""

    pinned_prefix: int | None = None
    """The prefix token with which a resumed run began, in place of the default."""

    # Only `llm-server` sets these.
    served_name: str | None = None
    max_active: int | None = None
    chat_defaults: Mapping[str, Any] = field(default_factory=dict)
    """Values for the fields that a chat body leaves out."""
    score_completions: bool = False
    """Score every completions body, and join text parts, as Apple's server does."""

    @property
    def is_remote(self) -> bool:
        return self.model.lower().startswith(("http://", "https://"))

    @property
    def applied_adapter(self) -> str | Path | None:
        """The adapter that the model itself runs with."""
        return (self.adapter or {}).get(UNNAMED)

    @property
    def named_adapters(self) -> dict[str, str | Path]:
        """The adapters that a request can choose."""
        return {name: path for name, path in (self.adapter or {}).items() if name != UNNAMED}

    def for_other(self, model: str) -> Self:
        """The same settings for another model, less those that belong to this one."""
        own = dict.fromkeys(["adapter", "tokenizer", "revision", "draft_model", "pinned_prefix"])
        return replace(self, model=model, **own)  # type: ignore[arg-type]

    def with_adapter_applied(self) -> Self:
        """Apply the adapter to the model, for a command with no requests that could name it."""
        if not self.adapter:
            return self
        path, *others = self.adapter.values()
        if others:
            raise LoadError(
                f"--adapter gives {len(self.adapter)} adapters, and this runs one model. "
                "Run it once for each."
            )
        return replace(self, adapter={UNNAMED: path})
