"""Lists and fetches the files of a repository on the Hugging Face hub."""

import logging
import os
import threading
import time
from concurrent.futures import Future, wait
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from logitd._protocol.errors import LoadError

_WAIT_IF_CACHED = 5
# One start-up asks the hub several times, and need wait for a silent one only once.
_REMEMBER_SILENCE = 30
_silent_until: dict[tuple[str, float], float] = {}


def is_hub_id(name: str) -> bool:
    return bool(name) and not name.startswith((".", "/", "~")) and name.count("/") <= 1


def cached_folder(name: str, revision: str | None) -> Path | None:
    with suppress(LoadError):
        return download(name, revision, [], offline=True)
    return None


def cached_files(name: str, revision: str | None) -> list[str]:
    if (folder := cached_folder(name, revision)) is None:
        return []
    return sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file())


def listed_files(name: str, revision: str | None) -> list[str]:
    try:
        is_cached = bool(cached_files(name, revision))
        files = _ask(name, revision, is_cached).result().siblings or []
    except Exception as error:
        raise _not_fetched(name, revision, error) from error
    return sorted(file.rfilename for file in files)


def download(name: str, revision: str | None, patterns: list[str], offline: bool = False) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class TerminalBar(tqdm):
        """Shows only on a terminal, and only for a download that takes a while."""

        def __init__(self, *args: Any, **options: Any) -> None:
            options |= {"disable": not os.isatty(2), "delay": 1.0}
            super().__init__(*args, **options)  # type: ignore[no-untyped-call]

    try:
        offline = offline or _must_use_cache(name, revision, patterns)
        return Path(
            snapshot_download(
                name,
                revision=revision,
                allow_patterns=patterns,
                ignore_patterns=["onnx/*", "original/*", "runs/*", "checkpoint-*"],
                local_files_only=offline,
                tqdm_class=TerminalBar,
            )
        )
    except Exception as error:  # the hub's client raises many unrelated types
        raise _not_fetched(name, revision, error) from error


def _must_use_cache(name: str, revision: str | None, patterns: list[str]) -> bool:
    """Whether the hub is silent, for which `snapshot_download` would wait for ever."""
    files = cached_files(name, revision)
    # Safetensors are asked for first, also of a repository that has only pickles.
    wanted = [*patterns, "pytorch_model*.bin"]
    is_cached = any(fnmatch(file, pattern) for file in files for pattern in wanted)
    try:
        _ask(name, revision, is_cached)
    except TimeoutError:
        if is_cached:
            return True
        raise
    return False


def _ask(name: str, revision: str | None, is_cached: bool) -> Future[Any]:
    """The hub's answer about a repository, which may be an error. Silence is a `TimeoutError`."""
    from huggingface_hub import HfApi, constants

    endpoint = constants.ENDPOINT
    seconds = _WAIT_IF_CACHED if is_cached else constants.HF_HUB_DOWNLOAD_TIMEOUT
    answer = Future[Any]()

    def ask() -> None:
        try:
            answer.set_result(HfApi().model_info(name, revision=revision, timeout=2 * seconds))
        except Exception as error:
            answer.set_exception(error)

    if time.monotonic() >= _silent_until.get((endpoint, seconds), 0):
        # The client's timeout starts again for each address and each read, and omits DNS.
        threading.Thread(target=ask, daemon=True).start()
        if wait([answer], seconds).done:
            return answer
        _silent_until[endpoint, seconds] = time.monotonic() + _REMEMBER_SILENCE
        if is_cached:
            logging.getLogger("logitd").warning(
                "The hub did not answer in %g s, so its cache is used.", seconds
            )
    advice = "" if is_cached else " HF_HUB_DOWNLOAD_TIMEOUT sets how long to wait."
    raise TimeoutError(f"nothing, for {seconds:g} s.{advice}")


def _not_fetched(name: str, revision: str | None, error: Exception) -> LoadError:
    at = f" at revision '{revision}'" if revision else ""
    cause = " ".join(str(error).split()) or type(error).__name__
    return LoadError(
        f"The model '{name}' is not a folder, and could not be fetched from the hub{at}. "
        f"Check the name, and log in (hf auth login) if it is gated. The hub said: {cause}"
    )
