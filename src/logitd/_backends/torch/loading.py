"""Loads a checkpoint with transformers, or says why that cannot be done."""

import copy
import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMultimodalLM, PreTrainedModel
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
)

from logitd._backends.footprint import check_torch_fits
from logitd._backends.torch.devices import free_memory
from logitd._models.heads.backbone import HEAD_TENSORS, backbone_config
from logitd._models.loading.checkpoint import Checkpoint, UnsupportedModelError
from logitd._protocol.errors import LoadError

_log = logging.getLogger("logitd")

_OTHER_HEADS = ("Classification", "QuestionAnswering", "RewardModel")
# Their own kernels come from the hub, and round the activations whatever the dtype.
_WIDENED_METHODS = ("mxfp4", "fp8")
# Old checkpoints store the causal mask as the bias of an attention module.
_LEARNED = re.compile(r"\.weight$|(?<!\.attn)(?<!\.attention)\.bias$")


def load_model(
    checkpoint: Checkpoint, device: torch.device, dtype: str, trust_remote_code: bool
) -> PreTrainedModel:
    backbone = backbone_config(checkpoint)
    loader = _loader(checkpoint.name, backbone or checkpoint.config, trust_remote_code)
    method = _quantisation(checkpoint.config)
    # transformers skips a method that it does not know, and runs the packed bits as weights.
    if method and not _knows(method):
        raise _cannot_dequantise(checkpoint, method, "it does not know the method.")
    folder, trust = str(checkpoint.folder), {"trust_remote_code": trust_remote_code}
    try:
        config = AutoConfig.from_pretrained(folder, **trust)
        if backbone:
            config = config.text_config if config.model_type == "jev" else config
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = True
        if method in _WIDENED_METHODS:
            config.quantization_config["dequantize"] = True
        if method in (None, *_WIDENED_METHODS):
            with torch.device("meta"):
                weights = loader.from_config(copy.deepcopy(config), **trust).num_parameters()
            check_torch_fits(checkpoint.name, weights, dtype, str(device), free_memory(device))
        _ = checkpoint.weight_files  # Fetches them.
        model, report = loader.from_pretrained(
            folder,
            config=config,
            dtype=dtype,
            # Weights go straight to a GPU, and need no room in main memory.
            device_map=None if device.type == "cpu" else {"": device},
            # Other implementations drop soft caps and sinks in some families.
            attn_implementation="eager",
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **trust,
        )
    except (LoadError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if method:
            raise _cannot_dequantise(checkpoint, method, str(error)) from error
        message = f"transformers cannot load {checkpoint.name}: {error}"
        raise UnsupportedModelError(message) from error
    if backbone:
        report["unexpected_keys"] = set(report["unexpected_keys"]) - HEAD_TENSORS
    _check_tensors(checkpoint.name, model, report)
    _correct(model, getattr(torch, dtype), widened=method in _WIDENED_METHODS)
    return model.eval()


def _correct(model: PreTrainedModel, dtype: torch.dtype, widened: bool) -> None:
    """Sets what transformers leaves wrong, in some of the versions that we allow."""
    if widened:  # 5.17 widens to bfloat16, whatever was asked for.
        for weight in model.parameters():
            if weight.dtype == torch.bfloat16:
                weight.data = weight.data.to(dtype)
    if model.config.model_type == "gpt_oss":  # 5.17 ignores the config's limit.
        for layer in model.model.layers:
            layer.mlp.experts.limit = getattr(model.config, "swiglu_limit", 7.0)
    # torch's grouped product, which runs all experts at once, takes only rows of whole 16 bytes.
    experts = (w for name, w in model.named_parameters() if "experts" in name and w.ndim == 3)
    if any(size * weight.element_size() % 16 for weight in experts for size in weight.shape[1:]):
        model.set_experts_implementation("eager")


def _check_tensors(name: str, model: PreTrainedModel, report: Mapping[str, Any]) -> None:
    # transformers fills such gaps at random, and goes on.
    if unset := sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}):
        raise UnsupportedModelError(
            f"The weights of {name} do not fit its config.json: {len(unset)} tensors are missing "
            f"or have another shape, such as {unset[0]}."
        )
    unused = sorted(report["unexpected_keys"])
    layers = tuple(
        f"{path}.{number}.".removeprefix(prefix)
        for path, module in model.named_modules()
        if isinstance(module, torch.nn.ModuleList)
        for number in range(len(module))
        for prefix in ("", f"{model.base_model_prefix}.")
    )
    if skipped := [key for key in unused if key.startswith(layers) and _LEARNED.search(key)]:
        raise UnsupportedModelError(
            f"The weights of {name} do not fit its config.json: its layers would run without "
            f"{len(skipped)} of their tensors, such as {skipped[0]}."
        )
    if unused:
        _log.warning(
            "%d tensors of the checkpoint are not used, such as %s.", len(unused), unused[0]
        )


def _loader(model: str, config: Mapping[str, Any], trust_remote_code: bool) -> Any:
    """The auto class of transformers that builds the model."""
    kind = str(config.get("model_type"))
    if config.get("is_encoder_decoder"):
        raise LoadError(f"{model} is an encoder-decoder model; logitd runs causal ones.")
    for name in config.get("architectures") or ():
        if str(name).endswith(_OTHER_HEADS):
            raise LoadError(f"{model} is a {name}, whose head logitd does not apply.")
    if kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return AutoModelForCausalLM
    if kind in MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES:
        return AutoModelForMultimodalLM
    if "AutoModelForCausalLM" not in (config.get("auto_map") or ()):
        raise UnsupportedModelError(
            f"transformers {transformers.__version__} has no causal language model of type "
            f"{kind!r}, which is that of {model}. If the type is new, try "
            "`pip install --upgrade transformers`."
        )
    if not trust_remote_code:
        raise LoadError(
            f"{model} needs Python code from its own repository. Read that code, and "
            "pass --trust-remote-code if you want it to run."
        )
    return AutoModelForCausalLM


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
    return UnsupportedModelError(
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
