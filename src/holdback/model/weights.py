"""Where a part's weights come from: a checkpoint's files, or a seeded draw."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Protocol

from torch import nn

from holdback.core.errors import InputError
from holdback.model import internals
from holdback.model.architecture import Architecture
from holdback.model.config import quantised
from holdback.model.internals import Network
from holdback.model.tensors import PLAIN_DTYPES, Tensors


class Weights(Protocol):
    """Each call builds a new part on the CPU, which the caller may change."""

    @property
    def architecture(self) -> Architecture: ...

    def shell(self) -> Network: ...

    def layer(self, index: int) -> nn.Module: ...


@dataclass(frozen=True)
class RandomInit:
    """The weights of a model that was never trained.

    Each part is built anew, since re-initialising one that was loaded silently does nothing.
    """

    architecture: Architecture
    seed: int

    def shell(self) -> Network:
        return self.architecture.fresh_shell(self.seed)

    def layer(self, index: int) -> nn.Module:
        return self.architecture.fresh_layer(self.seed, index)


class Checkpoint:
    """Trained weights. A tensor that is missing, unexpected or of the wrong shape is an error."""

    def __init__(self, architecture: Architecture, files: Tensors) -> None:
        self.architecture, self.files = architecture, files
        outline = architecture.outline
        expected = outline.state_dict()
        self._in_memory = internals.names_in_memory(outline, files.names)
        strangers = {name for name in self._in_memory.values() if name not in expected}
        self._refuse("unexpected", internals.without_ignorable(outline, strangers))
        self._floating = {name for name, tensor in outline.named_parameters() if tensor.is_floating_point()}
        self._names_by_layer: dict[int | None, list[str]] = {}
        for on_disk, name in self._in_memory.items():
            if name in expected:
                self._names_by_layer.setdefault(architecture.layer_of(name), []).append(on_disk)

    def shell(self) -> Network:
        shell = self.architecture.empty_shell()
        self._fill(shell, None)
        return shell

    def layer(self, index: int) -> nn.Module:
        layer = self.architecture.empty_layer(index)
        with self.architecture.in_outline(index, layer):
            self._fill(self.architecture.outline, index)
        return layer

    def _fill(self, network: Network, index: int | None) -> None:
        architecture = self.architecture
        tensors = self.files.read(self._names_by_layer.get(index, []))
        for name, tensor in tensors.items():
            if self._in_memory[name] in self._floating and tensor.dtype not in PLAIN_DTYPES:
                raise quantised(architecture.name)
        unfilled, misfits = internals.load_tensors(network, tensors, architecture.dtype, tie=index is None)
        self._refuse("wrongly shaped", misfits)
        self._refuse("missing", [name for name in unfilled if architecture.layer_of(name) == index])

    def _refuse(self, fault: str, names: Collection[str]) -> None:
        if names:
            others = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise InputError(
                f"{self.architecture.name} has {fault} tensors: {min(names)}{others}",
                "The weights do not match config.json; save or download the whole model again.",
            )
