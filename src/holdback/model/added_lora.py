"""A LoRA that goes on top of a model that it need not have been trained on, as a customer's does on a fine-tune.

It is two matrices on each of some of the layers' linear modules, and nothing else. Its files may be a stranger's.
"""

import contextlib
import functools
import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from holdback.core.errors import InputError
from holdback.core.files import write_text
from holdback.core.tensor_files import write_tensors
from holdback.model import internals
from holdback.model.adapter_files import Adapter, read_adapter, refuse_other_tensors
from holdback.model.adapters import ADAPTER_FILES, linear_modules
from holdback.model.architecture import Architecture
from holdback.model.internals import Network
from holdback.model.lora import MergedTensors, NotPlainLora
from holdback.model.opening import Model
from holdback.model.source import ADAPTER_CONFIG, NeedsConsentError, Source
from holdback.model.tensors import PLAIN_DTYPES, TensorsInMemory, without_wrappers
from holdback.model.weights import Checkpoint

_PREFIX = "base_model.model."
_MATRIX = re.compile(r"(?P<module>[\w.]{1,200})\.lora_(?P<side>[AB])(\.default)?\.weight")
_PLAIN_FIX = "Train a plain LoRA on the layers' attention and MLP matrices alone, as `holdback tune --lora 16` does."


@dataclass(frozen=True, eq=False)
class AddedLora:
    matrices: Mapping[str, tuple[torch.Tensor, torch.Tensor]]
    """`down` and `up` for each module's path. The module's output gains up @ down @ input, with no further scale."""
    fan_in_fan_out: bool = False
    """PEFT's word for modules that keep their weights transposed, as GPT-2's do."""

    @classmethod
    def of(cls, architecture: Architecture, matrices: Mapping[str, tuple[torch.Tensor, torch.Tensor]]) -> "AddedLora":
        modules = map(architecture.outline.get_submodule, matrices)
        return cls(matrices, any(isinstance(module, Conv1D) for module in modules))

    @property
    def rank(self) -> int:
        return max(len(down) for down, _ in self.matrices.values())

    def scaled(self, scale: float) -> "AddedLora":
        return replace(self, matrices={path: (down, scale * up) for path, (down, up) in self.matrices.items()})

    def to(self, device: torch.device) -> "AddedLora":
        moved = {path: (down.to(device), up.to(device)) for path, (down, up) in self.matrices.items()}
        return replace(self, matrices=moved)

    @contextlib.contextmanager
    def applied(self, network: Network) -> Iterator[None]:
        """No weight changes, so the network is exactly its old self afterwards."""
        with contextlib.ExitStack() as hooks:
            for path, (down, up) in self.matrices.items():
                add = functools.partial(_add_low_rank, down, up)
                hooks.enter_context(network.get_submodule(path).register_forward_hook(add))
            yield

    def on(self, model: Model) -> Model:
        """The model with this merged in, a tensor at a time as each is read."""
        name, architecture = model.source.name, model.architecture
        adapter = Adapter(name, self._config(name), TensorsInMemory(self._tensors()), frozenset({torch.float32}))
        try:
            merged = MergedTensors(architecture, model.weights.files, adapter)
        except NotPlainLora as error:
            fix = "Leave that module out of the adapter."
            raise InputError(f"A LoRA cannot be added to {error} of {name}", fix) from error
        return replace(model, weights=Checkpoint(architecture, merged))

    def save(self, folder: Path, base_name: str) -> None:
        """As PEFT would, with one rank for all modules and a scale of 1."""
        folder.mkdir(parents=True, exist_ok=True)
        config_file, tensors_file = ADAPTER_FILES
        write_text(folder / config_file, json.dumps(self._config(base_name), indent=2) + "\n")
        write_tensors(folder / tensors_file, self._tensors(), format="pt")

    def _config(self, base_name: str) -> dict[str, Any]:
        return {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base_name,
            "r": self.rank,
            "lora_alpha": self.rank,
            "lora_dropout": 0.0,
            "bias": "none",
            "fan_in_fan_out": self.fan_in_fan_out,
            "inference_mode": True,
            "target_modules": sorted(self.matrices),
        }

    def _tensors(self) -> dict[str, torch.Tensor]:
        tensors, rank = {}, self.rank
        for path, (down, up) in self.matrices.items():
            missing = rank - len(down)
            tensors[f"{_PREFIX}{path}.lora_A.weight"] = nn.functional.pad(down.cpu(), (0, 0, 0, missing)).contiguous()
            tensors[f"{_PREFIX}{path}.lora_B.weight"] = nn.functional.pad(up.cpu(), (0, missing)).contiguous()
        return tensors


def _add_low_rank(
    down: torch.Tensor, up: torch.Tensor, _module: nn.Module, inputs: tuple[torch.Tensor, ...], output: torch.Tensor
) -> torch.Tensor:
    change = nn.functional.linear(nn.functional.linear(inputs[0].to(down.dtype), down), up)
    return (output + change).to(output.dtype)


def read_added_lora(folder: Path, architecture: Architecture, *, follow_links: bool = False) -> AddedLora:
    """Runs no pickle and no pattern of the config's, and does not open the base that the config names."""
    adapter = _read_files(folder, follow_links)
    if adapter.variant_options:
        raise InputError(f"The adapter {folder} is no plain LoRA: it sets {adapter.variant_options[0]:.60}", _PLAIN_FIX)
    allowed = {
        f"{architecture.layers_path}.{index}.{name}": module
        for index, layer in enumerate(architecture.layers(architecture.outline))
        for name, module in linear_modules(layer).items()
    }
    matrices = {}
    for path, sides in _keys_by_module(adapter, architecture).items():
        if path not in allowed:
            cause = f"The adapter {folder} changes {path}, which is no linear module in a layer of {architecture.name}"
            raise InputError(cause, _PLAIN_FIX)
        if len(sides) != 2:
            raise adapter.misfit(f"{path} has only one of LoRA's two matrices")
        down, up = (adapter.tensors[sides[side]] for side in "AB")
        _check_shapes(adapter, path, allowed[path], down, up)
        down, up = down.float().clone(), up.float() * _scale(adapter, path, len(down))
        if not (down.isfinite().all() and up.isfinite().all()):
            cause = f"The adapter {folder} has values that are not finite, in {path}"
            raise InputError(cause, "Train it again, at a lower learning rate.")
        matrices[path] = down, up
    return AddedLora.of(architecture, matrices)


def _read_files(folder: Path, follow_links: bool) -> Adapter:
    source = Source(str(folder), folder)
    if not source.has_adapter:
        inner = folder / "adapter"
        fix = f"Give {inner}." if (inner / ADAPTER_CONFIG).is_file() else "Give the folder of a PEFT adapter."
        raise InputError(f"There is no {ADAPTER_CONFIG} in {folder}", fix)
    # A link in a stranger's archive could point at the owner's adapter, or at another customer's.
    links = [path.name for path in folder.glob("adapter*") if path.is_symlink()]
    if links and not follow_links:
        raise InputError(f"{min(links)!r} in {folder} is a link to another file", "Ask for the file itself.")
    try:
        adapter = read_adapter(source, allow_pickle=False, uses_patterns=False)
    except NeedsConsentError as error:
        raise InputError(f"The adapter {folder} is a pickle, which can run code", "Ask for safetensors.") from error
    refuse_other_tensors(source)
    return adapter


def _keys_by_module(adapter: Adapter, architecture: Architecture) -> dict[str, dict[str, str]]:
    """For each module's path in memory, the keys of its A and its B."""
    places = {}
    for key in adapter.tensors.names:
        matrix = _MATRIX.fullmatch(without_wrappers(key).removeprefix(_PREFIX))
        if matrix is None:
            raise InputError(f"The adapter {adapter.name} holds more than a plain LoRA ({key[:120]!r})", _PLAIN_FIX)
        places[key] = f"{matrix['module']}.weight", matrix["side"]
    in_memory = internals.names_in_memory(architecture.outline, {weight for weight, _ in places.values()})
    found: dict[str, dict[str, str]] = {}
    for key, (weight, side) in places.items():
        path = in_memory[weight].removesuffix(".weight")
        sides = found.setdefault(path, {})
        if side in sides:
            raise adapter.misfit(f"it has two LoRAs for {path}")
        sides[side] = key
    return found


def _check_shapes(adapter: Adapter, path: str, module: Any, down: torch.Tensor, up: torch.Tensor) -> None:
    outputs, inputs = module.weight.T.shape if isinstance(module, Conv1D) else module.weight.shape
    if not {down.dtype, up.dtype} <= PLAIN_DTYPES:
        raise adapter.misfit(f"the matrices of {path} are not plain floating-point numbers")
    rank = len(down) if down.dim() == 2 else 0
    if not rank or down.shape != (rank, inputs) or up.shape != (outputs, rank):
        shapes = f"{[*down.shape]} and {[*up.shape]}"
        raise adapter.misfit(f"the matrices of {path} have shapes {shapes}, and it maps {inputs} numbers to {outputs}")


def _scale(adapter: Adapter, path: str, rank: int) -> float:
    """PEFT takes the keys of alpha_pattern as regular expressions. A stranger's could run for ever."""
    alpha = adapter.config.get("lora_alpha", 8)
    for pattern, value in (adapter.config.get("alpha_pattern") or {}).items():
        name = pattern.removeprefix("^").replace("\\.", ".")
        if not re.fullmatch(r"[\w.]+", name):
            fix = "Name each module there in full, or give all modules one lora_alpha."
            raise InputError(f"The alpha_pattern of {adapter.name} holds a regular expression", fix)
        if path == name or (path.endswith(f".{name}") and not pattern.startswith("^")):
            alpha = value
            break
    return float(alpha) / (math.sqrt(rank) if adapter.config.get("use_rslora") else rank)
