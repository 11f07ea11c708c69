"""How a service is set up. Each field is a flag, a `LOGITD_*` variable and a keyword of `load`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from logitd._protocol.errors import LoadError
from logitd._protocol.limits import Limits

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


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

    # Only `llm-server` sets these.
    served_name: str | None = None
    max_active: int | None = None
    chat_defaults: Mapping[str, Any] = field(default_factory=dict)
    """Values for the fields that a chat body leaves out."""
    score_completions: bool = False
    """Score every completions body, and join text parts, as Apple's server does."""

    def refuse_adapters(self, command: str, flags: str = "--model") -> None:
        """For a command that makes no request which could name one."""
        if self.adapter:
            raise LoadError(f"{command} has no use for --adapter. Give the adapter as {flags}.")
