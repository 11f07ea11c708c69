"""Quantised checkpoints, each with the float32 one that its format's own library widens it to.

compressed-tensors does all the rounding. Its codes are then saved by it, or laid out as another
tool has them.
"""

import json
import math
import shutil
from pathlib import Path

from tests.support.families import edit_config


def _weights(kind, bits, strategy, **more):
    return {"type": kind, "num_bits": bits, "strategy": strategy} | more


def _groups(bits, size, **more):
    return _weights("int", bits, "group", group_size=size, **more)


_BLOCKS = _weights("float", 8, "block", block_structure=[128, 128])
_NVFP4 = _weights("float", 4, "tensor_group", group_size=16)
# How the weights are rounded, and the config of the tool whose layout they get, if it is another.
RECIPES = {
    "fp8-tensor": (_weights("float", 8, "tensor"), None),
    "fp8-channel": (_weights("float", 8, "channel"), None),
    "fp8-block": (_BLOCKS, {"quant_method": "fp8", "weight_block_size": [128, 128]}),
    "nvfp4": (_NVFP4, None),
    "nvfp4-modelopt": (_NVFP4, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
    "w4a16": (_groups(4, 128), None),
    "w4a16-asymmetric": (_groups(4, 32, symmetric=False), None),
    "w8a16": (_weights("int", 8, "channel"), None),
    "awq": (
        _groups(4, 128, symmetric=False),
        {"quant_method": "awq", "bits": 4, "version": "GEMM"},
    ),
    "gptq": (_groups(4, 32), {"quant_method": "gptq", "bits": 4}),
    "gptq-act-order": (
        _groups(4, 64, symmetric=False),
        {"quant_method": "gptq", "bits": 4, "desc_act": True, "checkpoint_format": "gptq_v2"},
    ),
    "gptq-8": (_groups(8, 32, symmetric=False), {"quant_method": "gptq", "bits": 8}),
}


def _scales(weight, args):
    """Rounds to nearest, over each cell's range."""
    import torch
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    rows, columns = weight.shape
    height = rows if args.strategy == "tensor" else (args.block_structure or [1])[0]
    width = args.group_size or (args.block_structure or [columns])[-1]
    grid = math.ceil(rows / height), math.ceil(columns / width)
    padded = torch.nn.functional.pad(weight, (0, -columns % width, 0, -rows % height))
    cells = padded.reshape(grid[0], height, grid[1], width)
    low, high = cells.amin((1, 3)), cells.amax((1, 3))
    whole = generate_gparam(low.min(), high.max()) if args.strategy == "tensor_group" else None
    scale, zero = calculate_qparams(low, high, args, global_scale=whole)
    if args.strategy == "tensor":
        scale, zero = scale.reshape(1), zero.reshape(1)
    stored = torch.float16 if args.type == "int" else torch.float32
    return scale.to(stored if whole is None else torch.float8_e4m3fn).float(), zero, whole


def _words(numbers, bits, order=None):
    """Packs each row's unsigned numbers into int32s, the first in the lowest bits."""
    import torch

    each = numbers.long().reshape(len(numbers), -1, 32 // bits)
    each = each if order is None else each[..., order]
    return (each << torch.arange(0, 32, bits)).sum(-1).int()


def _laid_out(method, own, codes, args, order):
    """From compressed-tensors' own tensors of a layer, and its codes, to another tool's."""
    import torch

    if method["quant_method"] == "fp8":
        return {"weight": own["weight"], "weight_scale_inv": own["weight_scale"]}
    if method["quant_method"] == "modelopt":
        whole = {"weight_scale_2": 1 / own["weight_global_scale"][0], "input_scale": torch.ones(())}
        return {"weight": own["weight_packed"], "weight_scale": own["weight_scale"]} | whole
    bits, scales = args.num_bits, own["weight_scale"].T.half()
    codes, zeros = (each.long() + (1 << bits - 1) for each in codes)
    if method["quant_method"] == "awq":
        packed = (_words(each.T, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for each in (codes, zeros))
        return dict(zip(("qweight", "qzeros"), packed, strict=True)) | {"scales": scales}
    ones = 0 if "checkpoint_format" in method else 0xFFFF_FFFF // ((1 << bits) - 1)
    return {
        "qweight": _words(codes[:, order.argsort()], bits).T,
        "qzeros": (_words(zeros.T, bits).long() - ones).int(),
        "scales": scales,
        "g_idx": (order.argsort() // args.group_size).int(),
    }


def quantise(source, folder, recipe, wide=None):
    """Quantises each `*_proj` of a checkpoint into `folder`, and writes the widened one too."""
    import torch
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.quantization import QuantizationScheme, dequantize, quantize
    from safetensors.torch import load_file, save_file

    weights, method = RECIPES[recipe]
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    format = infer_module_format(torch.nn.Linear, scheme).value
    narrow = load_file(Path(source) / "model.safetensors")
    widened = {name: tensor.float() for name, tensor in narrow.items()}
    for name in [name for name in narrow if name.endswith("_proj.weight")]:
        weight, order = narrow.pop(name).float(), torch.arange(widened[name].shape[1])
        if method and method.get("desc_act"):
            order = weight.abs().sum(0).argsort()
        fitted = scheme.model_copy(deep=True)
        if (args := fitted.weights).group_size:  # Narrow layers get shorter groups.
            args.group_size = math.gcd(args.group_size, len(order))
        scale, zero, whole = _scales(weight := weight[:, order], args)
        codes = quantize(weight, scale, zero, args, global_scale=whole)
        floats = dequantize(codes, scale, zero, args, torch.float32, whole)
        widened[name] = floats[:, order.argsort()].contiguous()
        state = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
        state |= {} if whole is None else {"weight_global_scale": whole}
        own = BaseCompressor.get_value_from_registry(format).compress(state, fitted)
        own = _laid_out(method, own, (codes, zero), args, order) if method else own
        narrow |= {
            name.removesuffix("weight") + key: each.contiguous() for key, each in own.items()
        }

    for to, tensors in [(folder, narrow)] + [(wide, widened)] * bool(wide):
        shutil.copytree(source, to, ignore=shutil.ignore_patterns("*.safetensors"))
        save_file(tensors, to / "model.safetensors", metadata={"format": "pt"})
    groups = {"group_0": json.loads(scheme.model_dump_json())}
    usual = {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}
    edit_config(folder, quantization_config=method or usual)
    return folder
