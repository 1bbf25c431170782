"""Quantised copies of a checkpoint. Each writer gives a matrix's packed tensors, and the weights that they stand for.

Those weights come from the format's own library where it runs here, and else from the levels before they are packed.
"""

import json
import shutil
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

GROUP = 16


@dataclass(frozen=True)
class Format:
    pack: Any
    config: dict


def write_quantised(source, target, kind):
    """Returns what each tensor of the model should read back as."""
    shutil.copytree(source, target)
    (file,) = target.glob("*.safetensors")
    stored, truth = {}, load_file(file)
    for each in target.glob("model*.safetensors*"):
        each.unlink()
    for name, weight in truth.items():
        if not name.endswith("_proj.weight"):
            stored[name] = weight
            continue
        parts, truth[name] = kind.pack(weight)
        stored |= {name.removesuffix("weight") + part: each.contiguous().clone() for part, each in parts.items()}
    save_file(stored, target / "model.safetensors")
    (target / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | kind.config))
    return truth


def words(rows, bits):
    """Each row of whole numbers as one long number, lowest first, cut into 32-bit words."""
    packed = []
    for row in rows.tolist():
        number = sum(value << (bits * at) for at, value in enumerate(row))
        packed.append(np.frombuffer(number.to_bytes(len(row) * bits // 8, "little"), "<i4"))
    return torch.tensor(np.array(packed))


def rounded(weight, bits, group):
    """Levels, zeros and scales, and the weights that they give. `group` has the group of each input."""
    columns = [weight[:, group == index] for index in range(int(group.max()) + 1)]
    low, high = (torch.stack([each.aminmax(dim=1)[end] for each in columns], 1) for end in (0, 1))
    scales = ((high - low) / (2**bits - 1)).half()
    zeros = (-low / scales).round().clamp(1, 2**bits - 1).long()
    levels = (weight / scales[:, group] + zeros[:, group]).round().clamp(0, 2**bits - 1).long()
    return levels, zeros, scales, (levels - zeros[:, group]) * scales[:, group].float()


def groups(inputs, *, shuffled):
    order = torch.randperm(inputs, generator=torch.Generator().manual_seed(0)) if shuffled else torch.arange(inputs)
    return order // GROUP


def fp8(block):
    def pack(weight):
        if block is None:
            scale = weight.abs().amax(1, keepdim=True) / 448
            packed = (weight / scale).to(torch.float8_e4m3fn)
            return {"weight": packed, "weight_scale": scale, "input_scale": torch.ones(1)}, packed.float() * scale
        scales, full = torch.zeros([-(-side // block) for side in weight.shape]), torch.zeros_like(weight)
        for row, column in np.ndindex(*scales.shape):
            part = slice(row * block, (row + 1) * block), slice(column * block, (column + 1) * block)
            scales[row, column] = full[part] = weight[part].abs().max() / 448
        packed = (weight / full).to(torch.float8_e4m3fn)
        return {"weight": packed, "weight_scale_inv": scales}, packed.float() * full

    return Format(pack, {"quantization_config": {"quant_method": "fp8", "weight_block_size": block and [block, block]}})


def gptq(bits, version="gptq", *, shuffled=False):
    def pack(weight):
        group = groups(weight.shape[1], shuffled=shuffled)
        levels, zeros, scales, truth = rounded(weight, bits, group)
        parts = {
            "qweight": words(levels, bits).T,
            "qzeros": words(zeros.T - int(version == "gptq"), bits),
            "scales": scales.T,
            "g_idx": group.int(),
            "bias": torch.zeros(len(weight)).half(),
        }
        return parts, truth

    return Format(pack, {"quantization_config": {"quant_method": "gptq", "bits": bits, "checkpoint_format": version}})


def awq():
    def interleaved(values):
        return words(values.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    def pack(weight):
        levels, zeros, scales, truth = rounded(weight, 4, groups(weight.shape[1], shuffled=False))
        return {"qweight": interleaved(levels.T), "qzeros": interleaved(zeros.T), "scales": scales.T}, truth

    return Format(pack, {"quantization_config": {"quant_method": "awq", "bits": 4, "version": "gemm"}})


def bitsandbytes(kind):
    def pack(weight):
        library = pytest.importorskip("bitsandbytes.functional")
        if kind == "int8":
            levels, scales, _ = library.int8_vectorwise_quant(weight.half())
            parts = {"weight": levels, "SCB": scales, "weight_format": torch.tensor(0, dtype=torch.uint8)}
            return parts, levels * scales[:, None] / 127
        packed, state = library.quantize_4bit(weight, quant_type=kind, compress_statistics=True)
        parts = {f"weight.{name}": each for name, each in state.as_dict(packed=True).items()}
        return parts | {"weight": packed}, library.dequantize_4bit(packed, state)

    return Format(pack, {"quantization_config": {"quant_method": "bitsandbytes"}})


def compressed_tensors(layout, **weights):
    def pack(weight):
        library = pytest.importorskip("compressed_tensors")
        from compressed_tensors.quantization.utils import calculate_qparams

        scheme = library.quantization.QuantizationScheme(targets=["Linear"], weights=weights)
        grouped = weight.unflatten(1, (-1, weights.get("group_size", weight.shape[1])))
        scale, zero = calculate_qparams(grouped.amin(2), grouped.amax(2), scheme.weights)
        parts = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
        packed = library.BaseCompressor.get_value_from_registry(layout).compress(parts, scheme)
        return packed, library.quantization.fake_quantize(weight, scale, zero, scheme.weights)

    return Format(pack, _compressed_config(layout, weights))


def compressed_tensors_in_shuffled_groups():
    def pack(weight):
        group = groups(weight.shape[1], shuffled=True)
        levels, zeros, scales, truth = rounded(weight, 4, group)
        parts = {
            "weight_packed": words(levels, 4),
            "weight_zero_point": words(zeros.T, 4).T,
            "weight_scale": scales,
            "weight_g_idx": group.int(),
            "weight_shape": torch.tensor(weight.shape),
        }
        return parts, truth

    weights = {"num_bits": 4, "strategy": "group", "group_size": GROUP, "symmetric": False, "actorder": "group"}
    return Format(pack, _compressed_config("pack-quantized", weights))


def _compressed_config(layout, weights):
    group = {"targets": ["Linear"], "weights": weights}
    settings = {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"group_0": group}}
    return {"quantization_config": settings}


def mlx(bits, mode="affine"):
    settings = {"group_size": 32, "bits": bits, "mode": mode}

    def pack(weight):
        library = pytest.importorskip("mlx.core")
        packed = library.quantize(library.array(weight.numpy()), **settings)
        truth = library.dequantize(*packed, **settings).astype(library.float32)
        tensors = [torch.tensor(np.array(each)) for each in packed]
        return dict(zip(("weight", "scales", "biases"), tensors, strict=False)), torch.tensor(np.array(truth))

    return Format(pack, {"quantization": settings})


FORMATS = {
    "fp8 by block": fp8(24),
    "fp8 by row": fp8(None),
    "gptq": gptq(4),
    "gptq in 3 bits": gptq(3),
    "gptq v2 in shuffled groups": gptq(8, "gptq_v2", shuffled=True),
    "awq": awq(),
    "bitsandbytes nf4": bitsandbytes("nf4"),
    "bitsandbytes int8": bitsandbytes("int8"),
    "compressed-tensors int4": compressed_tensors(
        "pack-quantized", num_bits=4, strategy="group", group_size=GROUP, symmetric=False
    ),
    "compressed-tensors fp8": compressed_tensors("float-quantized", num_bits=8, type="float", strategy="channel"),
    "compressed-tensors in shuffled groups": compressed_tensors_in_shuffled_groups(),
    "mlx": mlx(6),
    "mlx mxfp4": mlx(4, "mxfp4"),
}
