"""A GGUF file's tensors in transformers' names and layout, with what llama.cpp's converter did to them undone."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import nn

from holdback.core.errors import InputError
from holdback.model.architecture import Architecture
from holdback.model.gguf_file import GgufFile
from holdback.model.internals import Network
from holdback.model.tensors import Tensors
from holdback.model.weights import Weights


@dataclass(frozen=True, kw_only=True)
class _Conversion:
    """What the converter does to one family."""

    pairs_rotary: bool = False
    """Q and K are reordered to rotate neighbouring rows. transformers rotates the two halves of a head."""
    ungroups_qkv: bool = False
    """The fused matrix holds all of Q, then K, then V. transformers keeps each K and V with the queries that use it."""
    shifts_norms: bool = False
    """1 is added to each norm's gain."""
    transposes: bool = False


_CONVERSIONS = {
    **dict.fromkeys(("llama", "mistral3", "granite", "smollm3", "olmo", "arcee"), _Conversion(pairs_rotary=True)),
    **dict.fromkeys(("gptneox", "bloom", "falcon"), _Conversion(ungroups_qkv=True)),
    **dict.fromkeys(("gemma", "gemma2", "gemma3", "nemotron"), _Conversion(shifts_norms=True)),
    **dict.fromkeys(("qwen2", "qwen3", "phi2", "phi3", "olmo2", "gemma4", "command-r", "starcoder2"), _Conversion()),
    "gpt2": _Conversion(transposes=True),
}
"""The families whose conversion is known in full. A file of another is never taken for a whole model."""
_BLOCK = re.compile(r"blk\.(\d+)\.")
_EMBEDDING, _HEAD = "token_embd.weight", "output.weight"


class GgufTensors(Tensors):
    """A GGUF model as tensors of `architecture`. Only if `is_whole` does it have them all, and no others."""

    def __init__(self, file: GgufFile, architecture: Architecture) -> None:
        self._file, self._architecture = file, architecture
        outline = architecture.outline
        self._shapes = {name: tuple(each.shape) for name, each in outline.state_dict().items()}
        ends = {id(outline.get_input_embeddings().weight), *map(id, outline.get_output_embeddings().parameters())}
        self._by_token = {name for name, each in outline.named_parameters(remove_duplicate=False) if id(each) in ends}
        found = file.names_for(list(self._shapes), architecture.depth)
        if _HEAD not in file.tensors:
            found |= {name: _EMBEDDING for name in self._by_token if name.endswith(".weight")}
        self._found = {name: own for name, own in found.items() if self._fits(name, own)}

    @property
    def is_whole(self) -> bool:
        # The converter works out the rotary tables from the config.
        unused = {name for name in self._file.tensors if not name.startswith("rope_")} - set(self._found.values())
        return self._file.family in _CONVERSIONS and self._found.keys() == self._shapes.keys() and not unused

    @property
    def names(self) -> list[str]:
        return sorted(self._found)

    def read(self, names: Iterable[str]) -> dict[str, torch.Tensor]:
        return {name: self._read(name) for name in names}

    def _read(self, name: str) -> torch.Tensor:
        own = self._found[name]
        values = _in_transformers_layout(self._file, own, _values(self._file, own), self._architecture)
        if _conversion(self._file).shifts_norms and own.endswith("norm.weight"):
            values = values - 1
        if name not in self._by_token:
            return values
        # The converter pads some vocabularies, and cuts the padding off others.
        resized = torch.zeros(self._shapes[name])
        resized[: len(values)] = values[: len(resized)]
        return resized

    def _fits(self, name: str, own: str) -> bool:
        if own not in self._file.tensors:
            return False
        shape, wanted = tuple(self._file.tensors[own].shape[::-1]), self._shapes[name]
        if _conversion(self._file).transposes and _BLOCK.match(own):
            shape = shape[::-1]
        return shape[1:] == wanted[1:] if name in self._by_token else shape == wanted


class GgufMatrices:
    """The matrices of a GGUF model that is not whole in `architecture`: as they are stored, under their own names."""

    def __init__(self, file: GgufFile) -> None:
        self._file = file
        self._by_layer: dict[int, list[str]] = {}
        for name, tensor in file.tensors.items():
            if (block := _BLOCK.match(name)) and len(tensor.shape) > 1:
                self._by_layer.setdefault(int(block[1]), []).append(name)
        if not self._by_layer or _EMBEDDING not in file.tensors:
            raise InputError(f"{file.name} holds no layers of a language model", "Give the model's own GGUF file.")
        self.depth = len(self._by_layer)
        self.width = int(file.tensors[_EMBEDDING].shape[0])

    def layer(self, index: int) -> dict[str, torch.Tensor]:
        names = self._by_layer[sorted(self._by_layer)[index]]
        return {name: _values(self._file, name) for name in names}

    def embedding(self) -> torch.Tensor:
        return _values(self._file, _EMBEDDING)


class WithGgufLora:
    """`base` with a GGUF LoRA merged in, at the scale that llama.cpp gives it by default."""

    def __init__(self, file: GgufFile, base: Weights) -> None:
        self._file, self._base, self.architecture = file, base, base.architecture
        names = file.names_for(list(self.architecture.outline.state_dict()), self.architecture.depth)
        self._adapted = {name: own for name, own in names.items() if f"{own}.lora_a" in file.tensors}
        placed = {f"{own}.lora_{side}" for own in self._adapted.values() for side in "ab"}
        if file.family not in _CONVERSIONS:
            raise self._misfit(f"holdback does not know how llama.cpp lays out the family {file.family!r:.40}")
        if strangers := placed ^ file.tensors.keys():
            raise self._misfit(f"{min(strangers)} has no place in it")
        if not placed:
            raise self._misfit("it holds no tensors")

    def shell(self) -> Network:
        shell = self._base.shell()
        self._merge(shell, None, prefix="")
        return shell

    def layer(self, index: int) -> nn.Module:
        layer = self._base.layer(index)
        self._merge(layer, index, prefix=f"{self.architecture.layers_path}.{index}.")
        return layer

    def _merge(self, part: nn.Module, index: int | None, prefix: str) -> None:
        for name, own in self._adapted.items():
            if self.architecture.layer_of(name) != index:
                continue
            weight = part.get_parameter(name.removeprefix(prefix))
            down, up = _values(self._file, f"{own}.lora_a"), _values(self._file, f"{own}.lora_b")
            try:
                product = down @ up.T if own == _EMBEDDING else up @ down
                change = _in_transformers_layout(self._file, own, product, self.architecture)
            except RuntimeError as error:
                raise self._misfit(f"{own} has another shape") from error
            if change.shape != weight.shape:
                raise self._misfit(f"{own} has another shape")
            scale = self._file.lora_alpha / up.shape[1] if self._file.lora_alpha else 1
            # A new tensor, since the old one may be mapped from the base's file.
            weight.data = (weight.data + scale * change).to(weight.dtype)

    def _misfit(self, why: str) -> InputError:
        return InputError(
            f"{self._file.name} is a LoRA that cannot be applied to {self.architecture.name}: {why}",
            "Merge it into the model that it is for with llama-export-lora, and give the merged file.",
        )


def _conversion(file: GgufFile) -> _Conversion:
    return _CONVERSIONS.get(file.family, _Conversion())


def _values(file: GgufFile, name: str) -> torch.Tensor:
    return torch.from_numpy(file.values(name))


def _in_transformers_layout(
    file: GgufFile, name: str, values: torch.Tensor, architecture: Architecture
) -> torch.Tensor:
    conversion, module = _conversion(file), name.rpartition(".")[0].rpartition(".")[2]
    if conversion.pairs_rotary and module in ("attn_q", "attn_k"):
        config = architecture.config.get_text_config()
        head_size = getattr(config, "head_dim", None) or architecture.width // config.num_attention_heads
        return values.reshape(-1, head_size // 2, 2, *values.shape[1:]).transpose(1, 2).reshape(values.shape)
    if conversion.ungroups_qkv and module == "attn_qkv":
        head_size = architecture.width // architecture.config.get_text_config().num_attention_heads
        keys = (len(values) - architecture.width) // 2
        pieces = values.split([architecture.width, keys, keys])
        return torch.cat([piece.unflatten(0, (keys // head_size, -1)) for piece in pieces], 1).reshape(values.shape)
    if conversion.transposes and _BLOCK.match(name) and values.dim() == 2:
        return values.T.contiguous()
    return values
