"""Loads a checkpoint with transformers, or says why that cannot be done."""

import importlib.util
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from logitd._backends.checkpoint import Checkpoint
from logitd._backends.footprint import check_torch_fits
from logitd._protocol.errors import LoadError

_log = logging.getLogger("logitd")

_OTHER_HEADS = ("Classification", "QuestionAnswering", "RewardModel")
_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


def find_device(name: str | None) -> torch.device:
    gpus = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    counts = gpus | {"cpu": 1}
    if name in (None, "auto"):
        name = next(kind for kind, count in counts.items() if count)
    kind, _, number = name.partition(":")
    if kind not in counts or not (number or "0").isdecimal():
        raise LoadError(f"--device must be cpu, cuda, cuda:N or mps, not {name!r}.")
    if int(number or 0) >= counts[kind]:
        raise LoadError(
            f"--device is {name}, but torch {torch.__version__} sees {counts[kind]} {kind} "
            "devices. Choose another device, or install a build of torch for this one."
        )
    return torch.device(kind) if kind == "cpu" else torch.device(kind, int(number or 0))


def load_model(
    checkpoint: Checkpoint, device: torch.device, dtype: str | None, trust_remote_code: bool
) -> PreTrainedModel:
    if dtype not in (None, "auto", *_DTYPES):
        raise LoadError(f"--dtype must be one of {', '.join(_DTYPES)}, not {dtype!r}.")
    _check_architecture(checkpoint, trust_remote_code)
    method = _quantisation(checkpoint.config)
    # transformers skips a method that it does not know, and runs the packed bits as weights.
    if method and not _knows(method):
        raise _cannot_dequantise(checkpoint, method, "it does not know the method.")
    _ = checkpoint.weight_files  # Fetches them.
    if device.type == "cpu":
        check_torch_fits(checkpoint, _DTYPES.get(dtype or "", torch.float32).itemsize)
    # With accelerate, weights go straight to a GPU and need no room in main memory.
    direct = device.type != "cpu" and importlib.util.find_spec("accelerate") is not None
    try:
        with quiet_transformers():
            model, report = AutoModelForCausalLM.from_pretrained(
                str(checkpoint.folder),
                dtype=_DTYPES.get(dtype or "", torch.float32 if device.type == "cpu" else "auto"),
                device_map={"": device} if direct else None,
                # Other implementations drop soft caps and sinks in some families.
                attn_implementation="eager",
                trust_remote_code=trust_remote_code,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
            )
        if model.device != device:
            model.to(device)
    except Exception as error:
        if method:
            raise _cannot_dequantise(checkpoint, method, str(error)) from error
        raise LoadError(f"transformers cannot load {checkpoint.name}: {error}") from error

    # transformers fills such gaps at random, and goes on.
    if unset := sorted(
        {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    ):
        raise LoadError(
            f"The weights of {checkpoint.name} do not fit its config.json: {len(unset)} tensors "
            f"are missing or have another shape, such as {unset[0]}."
        )
    if unused := sorted(report["unexpected_keys"]):
        _log.warning(
            "%d tensors of the checkpoint are not used, such as %s.", len(unused), unused[0]
        )
    return model.eval()


def _check_architecture(checkpoint: Checkpoint, trust_remote_code: bool) -> None:
    config = checkpoint.config
    kind = config.get("model_type")
    if config.get("is_encoder_decoder"):
        raise LoadError(f"{checkpoint.name} is an encoder-decoder model; logitd runs causal ones.")
    for name in config.get("architectures") or ():
        if str(name).endswith(_OTHER_HEADS):
            raise LoadError(f"{checkpoint.name} is a {name}, which does not predict tokens.")
    if kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return
    if "AutoModelForCausalLM" not in (config.get("auto_map") or ()):
        raise LoadError(
            f"transformers {transformers.__version__} has no causal language model of type "
            f"{kind!r}, which is that of {checkpoint.name}. If the type is new, try "
            "`pip install --upgrade transformers`."
        )
    if not trust_remote_code:
        raise LoadError(
            f"{checkpoint.name} needs Python code from its own repository. Read that code, and "
            "pass --trust-remote-code if you want it to run."
        )


def _quantisation(config: Mapping[str, Any]) -> str | None:
    # MLX writes `quantization`, and names no method.
    settings = config.get("quantization_config") or config.get("quantization")
    if not isinstance(settings, dict):
        return None
    legacy = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    return str(settings.get("quant_method") or ("bitsandbytes" if legacy else "an unnamed method"))


def _knows(method: str) -> bool:
    from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

    return method in AUTO_QUANTIZER_MAPPING or method == "bitsandbytes"


def _cannot_dequantise(checkpoint: Checkpoint, method: str, cause: str) -> LoadError:
    return LoadError(
        f"{checkpoint.name} is quantised with {method}, which transformers cannot run here: "
        f"{cause.strip()}\nGive --model the unquantised checkpoint, or install what the method "
        "needs and choose a --device that it supports."
    )


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Its progress bars and advice concern calls that the user did not make."""
    output = transformers.logging
    verbosity, bars = output.get_verbosity(), output.is_progress_bar_enabled()
    output.set_verbosity_error()
    output.disable_progress_bar()
    try:
        yield
    finally:
        output.set_verbosity(verbosity)
        if bars:
            output.enable_progress_bar()
