"""How a service is set up. Each field is a flag, a `LOGITD_*` variable and a keyword of `load`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from logitd._protocol.errors import LoadError
from logitd._protocol.limits import Limits

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
UNNAMED = ""
"""The name of an adapter that is given none. It is applied to the model itself."""


@dataclass(frozen=True, kw_only=True)
class Options:
    model: str = DEFAULT_MODEL
    """A hub id, a folder, a GGUF file, a LoRA adapter or the URL of another server."""
    adapter: Mapping[str, str | Path] | None = None
    """LoRA adapters to serve beside the model, by name. Each is a hub id or a folder."""
    tokenizer: str | Path | None = None
    """A hub id or a folder, in place of the model's own."""
    revision: str | None = None
    backend: str = "auto"
    device: str | None = None
    dtype: str | None = None
    threads: int | None = None
    cache_memory: int | None = None
    """Bytes."""
    max_context: int | None = None
    draft: bool = True
    trust_remote_code: bool = False
    content_filter: Path | None = None
    ignore_unknown_fields: bool = False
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
    def applied_adapter(self) -> str | Path | None:
        """The adapter that the model itself runs with."""
        return (self.adapter or {}).get(UNNAMED)

    @property
    def named_adapters(self) -> dict[str, str | Path]:
        """The adapters that a request can choose."""
        return {name: path for name, path in (self.adapter or {}).items() if name != UNNAMED}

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
