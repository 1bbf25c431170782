"""A plain LoRA as changes to its base's tensors, made as each tensor is read. PEFT itself is not needed.

Plain means two matrices on each of some linear modules, and any tensors that the adapter holds whole.
"""

import functools
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from holdback.model import internals
from holdback.model.adapter_files import Adapter
from holdback.model.architecture import Architecture
from holdback.model.config import is_idle_tower, quantised
from holdback.model.source import ADAPTER_CONFIG
from holdback.model.tensors import PLAIN_DTYPES, Tensors, without_wrappers

_MATRIX = re.compile(r"(?P<module>.+)\.lora_(?P<side>[AB])(\.default)?(\.weight)?")
_SAVED_COPY = re.compile(r"\.(original_module|modules_to_save(\.default)?)(?=\.)")


class NotPlainLora(Exception):
    """The adapter may be sound, but only PEFT can merge it. The argument says what it uses."""


@dataclass
class _Change:
    """What the adapter does to one parameter. Tensors are given by their keys in the adapter's file."""

    start: str | None = None
    """The base's tensor, saved again since it was resized or trained. A tied parameter shares it."""
    own: str | None = None
    """A trained copy, which a tied parameter does not share."""
    matrices: dict[str, str] = field(default_factory=dict)
    """A and B."""
    module: str = ""
    """What the matrices were trained on, as the adapter names it."""
    transposed: bool = False


class MergedTensors(Tensors):
    """What PEFT's merge and `save_pretrained` would write, in the wider of the base's and the adapter's precision."""

    def __init__(self, architecture: Architecture, base: Tensors, adapter: Adapter) -> None:
        if adapter.variant_options:
            raise NotPlainLora(adapter.variant_options[0])
        self._outline, self._base, self._adapter = architecture.outline, base, adapter
        self._decoder = architecture.layers_path.rpartition(".")[0]
        self._origins: dict[str, str] = {}
        """For each name here, the name in the base."""
        self._on_disk: dict[str, str] = {}
        """For each name in memory, the name here."""
        self._name_tensors()
        embedding = self._on_disk.get(architecture.embedding_name)
        if embedding is None:
            raise adapter.misfit(f"{architecture.name} has no {architecture.embedding_name}")
        if (stored := base[self._origins[embedding]].dtype) not in PLAIN_DTYPES:
            raise quantised(architecture.name)
        self.dtype = functools.reduce(torch.promote_types, adapter.dtypes, stored)
        self._changes: dict[str, _Change] = {}
        self._sort_keys()
        self.unties = self._settle_ties(embedding)
        self.vocabulary_size = len(self[embedding])

    @property
    def names(self) -> list[str]:
        return sorted(self._origins)

    def read(self, names: Iterable[str]) -> dict[str, torch.Tensor]:
        return {name: self._merged(name) for name in names}

    def changed(self) -> dict[str, str]:
        """For each tensor that the adapter changes, its name in the base."""
        return {name: origin for name, origin in self._origins.items() if name in self._changes}

    def _name_tensors(self) -> None:
        """Old buffers are left out, and a missing prefix is put back."""
        outline = self._outline
        expected = outline.state_dict()
        for origin, in_memory in internals.names_in_memory(outline, self._base.names).items():
            if in_memory in expected or is_idle_tower(origin):
                lacks_prefix = in_memory == f"{outline.base_model_prefix}.{origin}"
                restore = lacks_prefix and not internals.is_converted(outline, origin)
                name = in_memory if restore and self._saved_name(in_memory) == in_memory else origin
                self._origins[name] = origin
                self._on_disk[in_memory] = name
        # Until `_settle_ties`, both of two tied parameters have a name.
        for pair in internals.ties(outline).items():
            for absent, present in (pair, pair[::-1]):
                if absent not in self._on_disk and present in self._on_disk:
                    self._on_disk[absent] = self._saved_name(absent)
                    self._origins[self._on_disk[absent]] = self._origins[self._on_disk[present]]

    def _saved_name(self, in_memory: str) -> str:
        return next(iter(internals.as_on_disk(self._outline, {in_memory: torch.empty(0)})))

    def _sort_keys(self) -> None:
        """Give every tensor of the adapter its place. One that has none is an error."""
        adapter = self._adapter
        paths = {key: re.sub(r"^(base_model\.model\.)+", "", without_wrappers(key)) for key in adapter.tensors.names}
        parameters = {key: _parameter_of(path) for key, path in paths.items()}
        in_memory = internals.names_in_memory(self._outline, set(parameters.values()))
        modules = dict(self._outline.named_modules(remove_duplicate=False))
        saved_modules = adapter.config.get("modules_to_save") or ()
        for key, parameter in parameters.items():
            loaded = in_memory[parameter]
            # A multimodal model can be tuned as its text model alone.
            inside = self._decoder + parameter.removeprefix("model")
            if loaded not in self._on_disk and inside in self._on_disk:
                loaded = inside
            change = self._changes.setdefault(self._place(parameter, loaded), _Change())
            if matrix := _MATRIX.fullmatch(paths[key]):
                module = modules.get(loaded.rpartition(".")[0])
                if isinstance(module, nn.Embedding | nn.Conv1d | nn.Conv2d | nn.Conv3d):
                    raise NotPlainLora(f"LoRA on {matrix['module']}")
                change.matrices[matrix["side"]] = key
                change.module = matrix["module"]
                # PEFT goes by the module's class too, whatever fan_in_fan_out says.
                change.transposed = isinstance(module, Conv1D)
            elif ".original_module." not in key and any(f"{name}." in parameter for name in saved_modules):
                change.own = key
            else:
                change.start = key
        for change in self._changes.values():
            if len(change.matrices) == 1:
                raise adapter.misfit(f"{change.module} has only one of LoRA's two matrices")
            if change.matrices and not self._is_target(change.module):
                raise adapter.misfit(f"{change.module} has a LoRA, and is not among its target_modules and layers")

    def _place(self, parameter: str, in_memory: str) -> str:
        # An adapter from before experts were stacked names them as the files do.
        if parameter in self._origins and parameter != in_memory:
            return parameter
        if in_memory not in self._on_disk:
            raise self._adapter.misfit(f"the base has no {parameter}")
        if in_memory not in self._origins and internals.is_converted(self._outline, self._on_disk[in_memory]):
            raise NotPlainLora(f"the stacked tensor {in_memory}")
        return self._on_disk[in_memory]

    def _is_target(self, module: str) -> bool:
        """PEFT would pass over the matrices of any other module, and other programs would not."""
        config = self._adapter.config
        targets, excluded = config.get("target_modules"), config.get("exclude_modules") or []
        if isinstance(excluded, str):
            if re.fullmatch(excluded, module):
                return False
        elif any(f".{module}".endswith(f".{name}") for name in excluded):
            return False
        if isinstance(targets, str):
            return targets == "all-linear" or re.fullmatch(targets, module) is not None
        if not isinstance(targets, list) or not targets or module in targets:
            return True
        layers = config.get("layers_to_transform")
        if layers is not None and layers != []:
            index = re.search(r"\.(\d+)\.", module)
            if index is None or int(index[1]) not in (layers if isinstance(layers, list) else [layers]):
                return False
        return module.rpartition(".")[2] in {str(target).rpartition(".")[2] for target in targets}

    def _settle_ties(self, embedding: str) -> bool:
        """Whether the head has come apart from the embedding. If not, it needs no tensor of its own."""
        apart = False
        for pair in internals.ties(self._outline).items():
            if not all(name in self._on_disk for name in pair):
                continue
            follower, leader = (self._on_disk[name] for name in pair)
            if follower in self._changes or leader in self._changes:
                if self._adapter.config.get("ensure_weight_tying"):
                    raise NotPlainLora("ensure_weight_tying")
                first = self._changes.setdefault(follower, _Change())
                second = self._changes.setdefault(leader, _Change())
                first.start = first.start or second.start
                second.start = second.start or first.start
                if not torch.equal(self[follower], self[leader]):
                    if leader != embedding:
                        raise self._adapter.misfit(f"it unties {follower} from {leader}")
                    apart = True
                    continue
            del self._origins[follower]
        return apart

    def _merged(self, name: str) -> torch.Tensor:
        tensor = self._base[self._origins[name]]
        if (stored := tensor.dtype) not in PLAIN_DTYPES:
            return tensor
        change = self._changes.get(name, _Change())
        if key := change.own or change.start:
            tensor = self._adapter.tensors[key]
        if change.matrices:
            tensor = tensor.to(torch.promote_types(tensor.dtype, torch.float32)) + self._delta(change, tensor.shape)
        # Some families keep a few tensors in float32 whatever the rest is in.
        return tensor.to(torch.promote_types(stored, self.dtype))

    def _delta(self, change: _Change, shape: torch.Size) -> torch.Tensor:
        a, b = (self._adapter.tensors[change.matrices[side]].float() for side in "AB")
        if a.dim() != 2 or b.dim() != 2 or len(a) != b.shape[1] or not a.numel():
            raise self._adapter.misfit(f"the matrices of {change.module} have shapes {[*a.shape]} and {[*b.shape]}")
        delta = (b @ a).T if change.transposed else b @ a
        if delta.shape != shape:
            raise self._adapter.misfit(f"it changes {change.module} by {[*delta.shape]}, and the base has {[*shape]}")
        return delta.mul_(self._scale(change.module, len(a)))

    def _scale(self, module: str, rank: int) -> float:
        config = self._adapter.config

        def setting(patterns: str, default: str) -> Any:
            for pattern, value in (config.get(patterns) or {}).items():
                if re.match(rf"(.*\.)?({pattern})$", module):
                    return value
            return config.get(default, 8)

        if (stated := setting("rank_pattern", "r")) != rank:
            raise self._adapter.misfit(f"{module} has rank {rank}, and {ADAPTER_CONFIG} says {stated}")
        return float(setting("alpha_pattern", "lora_alpha") / (math.sqrt(rank) if config.get("use_rslora") else rank))


def _parameter_of(path: str) -> str:
    if matrix := _MATRIX.fullmatch(path):
        return f"{matrix['module']}.weight"
    if variant := re.search(r"\.(lora_\w+|trainable_tokens_\w+)", path):
        raise NotPlainLora(variant[1])
    return _SAVED_COPY.sub("", path)
