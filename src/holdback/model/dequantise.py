"""A quantised checkpoint as plain weights, unpacked as each tensor is read.

bitsandbytes, compressed-tensors and MLX are unpacked by their own libraries. FP8 is a product, and GPTQ and AWQ are
unpacked here because their libraries need a GPU or another version of torch. A module in any other format is left
as it is, for the caller to refuse.
"""

import importlib
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers.pytorch_utils import Conv1D

from holdback.core.errors import InputError, first_line, missing_extra
from holdback.model import internals
from holdback.model.internals import Network
from holdback.model.source import Source
from holdback.model.tensors import Tensors

Parts = dict[str, torch.Tensor]
"""One module's tensors, by their names within it."""
Settings = Mapping[str, Any]
"""The quantisation settings of config.json."""

_FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2)
_ACTIVATION_SCALES = {
    *("input_scale", "input_zero_point", "input_global_scale", "input_scale_ub", "activation_scale"),
    *("output_scale", "output_zero_point", "kv_scale", "k_scale", "v_scale", "k_zero_point", "v_zero_point"),
}
"""For rounding activations and the cache while the model runs. They change no weight."""
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]
"""Where AWQ keeps each of eight neighbouring values in a word."""


class UnreadFormat(InputError):
    """The weights are packed in a way that holdback cannot undo."""

    def __init__(self, name: str, why: str) -> None:
        super().__init__(
            f"{name} is quantised in a form that holdback cannot unpack ({why})",
            "Serve it with the program that it was made for, such as vLLM, and match its address. Or load it there, "
            "save its weights in bfloat16, and give that folder.",
        )


@dataclass(frozen=True)
class _Packed:
    """One quantised module."""

    unpack: Callable[[str, Parts, Settings], torch.Tensor]
    parts: tuple[str, ...]


class DequantisedTensors(Tensors):
    """`outline` is the model that the tensors are for, where it is known."""

    def __init__(self, source: Source, inner: Tensors, outline: Network | None = None) -> None:
        self._name, self._inner, self._settings = source.name, inner, _settings_of(source)
        self._packed: dict[str, _Packed] = {}
        self._transposed: set[str] = set()
        self._plain: set[str] = set()
        for module, parts in _by_module(inner.names).items():
            kept = set(parts) - _ACTIVATION_SCALES
            if unpack := self._format_of(module, kept):
                self._packed[module] = _Packed(unpack, tuple(sorted(kept - {"bias"})))
                kept &= {"bias"}
            self._plain |= {f"{module}.{part}" if module else part for part in kept}
        if outline is not None:
            self._fit_to(outline)

    @property
    def names(self) -> list[str]:
        return sorted(self._plain | {f"{module}.weight" for module in self._packed})

    def read(self, names: Iterable[str]) -> dict[str, torch.Tensor]:
        names = list(names)
        tensors = self._inner.read(name for name in names if name in self._plain)
        for name in names:
            if name not in self._plain:
                tensors[name] = self._unpacked(name.removesuffix(".weight"))
        return tensors

    def _format_of(self, module: str, parts: Collection[str]) -> Callable[[str, Parts, Settings], torch.Tensor] | None:
        """By the tensors where they tell, since older tools leave config.json as it was."""
        if any(part.startswith("weight.quant_state.bitsandbytes") for part in parts):
            return _bitsandbytes_4bit
        if "SCB" in parts:
            return _bitsandbytes_8bit
        if {"qweight", "qzeros", "scales"} <= set(parts):
            return _gptq_or_awq
        if "weight_scale" in parts and self._settings.get("quant_method") == "compressed-tensors":
            return _compressed_tensors
        if "weight" not in parts:
            return None
        dtype = self._inner[f"{module}.weight" if module else "weight"].dtype
        if dtype == torch.uint32 and "scales" in parts:
            return _mlx
        if dtype in _FP8 and set(parts) <= {"weight", "bias", "weight_scale", "weight_scale_inv"}:
            return _fp8
        return None

    def _fit_to(self, outline: Network) -> None:
        modules, expected = dict(outline.named_modules()), outline.state_dict()
        names = [f"{module}.{end}" for module in self._packed for end in ("weight", "bias")]
        in_memory = internals.names_in_memory(outline, names)
        for module, packed in self._packed.items():
            # These quantisers turn GPT-2's Conv1D into a linear module, whose weight lies the other way round.
            is_conv = isinstance(modules.get(in_memory[f"{module}.weight"].removesuffix(".weight")), Conv1D)
            if is_conv and packed.unpack not in (_fp8, _compressed_tensors):
                self._transposed.add(module)
            # AutoGPTQ gives every module a bias, of zeros where the model has none.
            bias = f"{module}.bias"
            if bias in self._plain and in_memory[bias] not in expected and not self._inner[bias].any():
                self._plain.remove(bias)

    def _unpacked(self, module: str) -> torch.Tensor:
        packed = self._packed[module]
        parts = {part: self._inner[f"{module}.{part}"] for part in packed.parts}
        try:
            weight = packed.unpack(module, parts, self._settings).float()
        except InputError:
            raise
        except Exception as error:  # Each library has its own errors for tensors that do not fit their settings.
            raise UnreadFormat(self._name, f"{module}: {first_line(error, 80)}") from error
        return (weight.T if module in self._transposed else weight).contiguous()


def _settings_of(source: Source) -> Settings:
    config = source.config_json()
    for part in (config, config.get("text_config")):
        for key in ("quantization", "quantization_config", "compression_config"):
            if isinstance(part, dict) and isinstance(settings := part.get(key), dict):
                return settings
    # Where AutoGPTQ and AutoAWQ kept them at first.
    for filename in ("quantize_config.json", "quant_config.json"):
        if (source.folder / filename).is_file():
            return source.read_json(filename)
    return {}


def _by_module(names: Iterable[str]) -> dict[str, list[str]]:
    modules: dict[str, list[str]] = {}
    for name in names:
        # bitsandbytes keeps its scales below the weight, as in `q_proj.weight.absmax`.
        module, below, part = name.partition(".weight.")
        if below:
            part = f"weight.{part}"
        else:
            module, _, part = name.rpartition(".")
        modules.setdefault(module, []).append(part)
    return modules


def _library(module: str, format_name: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra("quantised", f"Reading weights that {format_name} packed") from error


def _fp8(_module: str, parts: Parts, settings: Settings) -> torch.Tensor:
    """One scale for the matrix, each row or each block. In spite of its name, `weight_scale_inv` multiplies."""
    weight = parts["weight"].float()
    scale = parts.get("weight_scale_inv", parts.get("weight_scale"))
    if scale is None:
        return weight
    # A scale that is a byte is the exponent of a power of two.
    scale = torch.exp2(scale.float() - 127) if scale.dtype == torch.uint8 else scale.float()
    if scale.dim() < 2 or scale.shape in ((1, 1), (len(weight), 1)):
        return weight * scale.reshape(-1, 1)
    rows, columns = weight.shape
    height, width = settings.get("weight_block_size") or (rows // len(scale), columns // scale.shape[1])
    return weight * scale.repeat_interleave(height, 0)[:rows].repeat_interleave(width, 1)[:, :columns]


def _gptq_or_awq(_module: str, parts: Parts, settings: Settings) -> torch.Tensor:
    """Both keep (level − zero) · scale, with a zero and a scale for each output and each group of inputs."""
    packed, scales = parts["qweight"], parts["scales"].float()
    groups, outputs = scales.shape
    bits = 32 * parts["qzeros"].shape[1] // outputs
    if packed.dtype != torch.int32 or str(settings.get("version")).lower() in ("gemv", "gemv_fast", "marlin"):
        raise ValueError("it is laid out for one GPU kernel")
    zeros = _unpack_words(parts["qzeros"], bits)
    if packed.shape[1] == outputs:
        # GPTQ packs along the inputs.
        levels = _unpack_words(packed.T, bits).T
        if _stores_zeros_less_one(settings):
            zeros = (zeros + 1) % 2**bits
    else:
        # AWQ packs along the outputs, in an order of its own.
        levels = _unpack_words(packed, bits).unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1)
        zeros = zeros.unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1)
    if "g_idx" in parts:
        group = parts["g_idx"].long()
    else:
        size = len(levels) // groups if len(levels) % groups == 0 else settings["group_size"]
        group = torch.arange(len(levels)) // size
    weight: torch.Tensor = (levels - zeros[group]) * scales[group]
    return weight.T


def _stores_zeros_less_one(settings: Settings) -> bool:
    if settings.get("quant_method") == "auto-round":
        return "auto_gptq" in settings.get("packing_format", "auto_gptq")
    return "gptq_v2" not in (settings.get("checkpoint_format"), settings.get("format"))


def _unpack_words(words: torch.Tensor, bits: int) -> torch.Tensor:
    """Each row is a stream of bits, lowest first, in which a value may straddle two 32-bit words."""
    if not 2 <= bits <= 8:
        raise ValueError(f"it has {bits} bits a weight")
    octets = torch.nn.functional.pad(words.contiguous().view(torch.uint8), (0, 1)).int()
    starts = torch.arange(32 * words.shape[1] // bits) * bits
    pairs = octets[:, starts // 8] | (octets[:, starts // 8 + 1] << 8)
    values: torch.Tensor = (pairs >> (starts % 8).int()) & (2**bits - 1)
    return values


def _bitsandbytes_4bit(_module: str, parts: Parts, _settings: Settings) -> torch.Tensor:
    library = _library("bitsandbytes.functional", "bitsandbytes")
    scales = {name.removeprefix("weight."): tensor for name, tensor in parts.items() if name != "weight"}
    state = library.QuantState.from_dict(scales, torch.device("cpu"))
    weight: torch.Tensor = library.dequantize_4bit(parts["weight"], state)
    return weight


def _bitsandbytes_8bit(_module: str, parts: Parts, _settings: Settings) -> torch.Tensor:
    library = _library("bitsandbytes.functional", "bitsandbytes")
    if "weight_format" in parts and parts["weight_format"].any():
        raise ValueError("it is laid out for one GPU kernel")
    weight: torch.Tensor = library.int8_vectorwise_dequant(parts["weight"], parts["SCB"])
    return weight


def _compressed_tensors(module: str, parts: Parts, settings: Settings) -> torch.Tensor:
    compressors = _library("compressed_tensors.compressors", "compressed-tensors")
    quantization = _library("compressed_tensors.quantization", "compressed-tensors")
    group = _group_of(module, settings)
    # The order in which the inputs were rounded is in `weight_g_idx` wherever it matters.
    weights = {key: value for key, value in group["weights"].items() if key != "actorder"}
    scheme = quantization.QuantizationScheme(targets=group["targets"], weights=weights)
    if "weight_g_idx" in parts:
        return _in_shuffled_groups(parts, weights["num_bits"])
    compressor = compressors.BaseCompressor.get_value_from_registry(group.get("format") or settings["format"])
    weight: torch.Tensor = compressor.decompress(parts, scheme)["weight"]
    return weight


def _group_of(module: str, settings: Settings) -> Settings:
    """A group that names the module comes before one that names its class."""
    matching = _library("compressed_tensors.utils.match", "compressed-tensors")
    groups: list[Settings] = [group for group in settings["config_groups"].values() if group.get("weights")]
    for group in groups:
        if any(matching.match_name(module, target) for target in group["targets"]):
            return group
    by_class = "Embedding" if "embed" in module else "Linear"
    return next((group for group in groups if by_class in group["targets"]), groups[0])


def _in_shuffled_groups(parts: Parts, bits: int) -> torch.Tensor:
    """Earlier releases of compressed-tensors wrote `weight_g_idx`, which its present one does not read."""
    group = parts["weight_g_idx"].long()
    levels = _unpack_words(parts["weight_packed"], bits)[:, : len(group)]
    if "weight_zero_point" in parts:
        levels = levels - _unpack_words(parts["weight_zero_point"].T, bits).T[: len(levels), group]
    else:
        levels = levels - 2 ** (bits - 1)
    return levels * parts["weight_scale"].float()[:, group]


def _mlx(module: str, parts: Parts, settings: Settings) -> torch.Tensor:
    mlx = _library("mlx.core", "MLX")
    own = settings[module] if isinstance(settings.get(module), dict) else settings
    scales = parts["scales"].float() if parts["scales"].is_floating_point() else parts["scales"]
    biases = mlx.array(parts["biases"].float().numpy()) if "biases" in parts else None
    if not parts.keys() <= {"weight", "scales", "biases"}:
        raise ValueError("it has scales of an unknown kind")
    weight = mlx.dequantize(
        mlx.array(parts["weight"].numpy()),
        mlx.array(scales.numpy()),
        biases,
        group_size=own["group_size"],
        bits=own["bits"],
        mode=own.get("mode", "affine"),
    )
    return torch.tensor(np.array(weight.astype(mlx.float32)))
