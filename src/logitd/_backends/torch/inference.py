"""The settings of torch under which a model runs."""

import threading
from collections.abc import Callable
from contextlib import ContextDecorator
from typing import Any, TypeVar, cast

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])

# cuDNN rounds float32 to TF32 by default, and many programs and containers allow it everywhere.
_OPERATIONS = (
    torch.backends.cuda.matmul,
    torch.backends.cudnn.conv,
    torch.backends.mkldnn.matmul,
    torch.backends.mkldnn.conv,
)


class _ProcessSettings(ContextDecorator):
    """Sets torch's precision while any model computes, then restores the program's own."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._precisions = [each.fp32_precision for each in _OPERATIONS]
                self._cudnn_attention = torch.backends.cuda.cudnn_sdp_enabled()
            self._users += 1
            # cuDNN builds a plan for each shape of attention, and nearly every step has a new one.
            self._set(["ieee"] * len(_OPERATIONS), cudnn_attention=False)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._set(self._precisions, self._cudnn_attention)

    def _set(self, precisions: list[str], cudnn_attention: bool) -> None:
        for operation, precision in zip(_OPERATIONS, precisions, strict=True):
            operation.fp32_precision = precision
        torch.backends.cuda.enable_cudnn_sdp(cudnn_attention)


_process_settings = _ProcessSettings()


def inference(function: _Function) -> _Function:
    """Decorates an entry point to run without gradients, and without TF32."""
    return cast(_Function, _process_settings(torch.inference_mode()(function)))
