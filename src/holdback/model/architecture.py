"""Building the parts of any causal language model from its config, with no table of families.

A model is a list of decoder layers and a *shell*: everything else, such as the embedding, the final
norm and the head. The shell is an ordinary transformers model whose layers hold no weights.
"""

import copy
import functools
import hashlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch
from torch import nn

from holdback.core.errors import InputError, first_line
from holdback.model import internals
from holdback.model.config import model_class
from holdback.model.internals import Network

UNSUPPORTED_FIX = "holdback needs a model whose decoder is one list of layers, run in order."


class Architecture:
    def __init__(
        self, name: str, config: Any, *, device: torch.device, dtype: torch.dtype, trust_remote_code: bool
    ) -> None:
        self.name, self.config, self.device, self.dtype = name, config, device, dtype
        self._trust_remote_code = trust_remote_code
        self._layer_builders: dict[int, Callable[[], nn.Module]] = {}
        try:
            with _weightless():
                first = self._construct()
        except Exception as error:  # A family's constructor raises whatever a bad config leads it to.
            raise InputError(
                f"{name} cannot be built from its config ({first_line(error)})",
                "Restore the original config.",
            ) from error
        self.layers_path = _find_layers(name, first)
        self._layer_classes = {type(layer) for layer in self.layers(first)}
        self.outline: Network = self.empty_shell()
        """The whole model without weights."""
        self.depth = len(self.layers(self.outline))
        self.layer_outputs: int | None = None
        """How long a tuple a layer returns, or None for a bare tensor. Set by `check_replay`."""

    @property
    def context_length(self) -> int | None:
        length = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        return length if isinstance(length, int) and length > 0 else None

    @property
    def vocabulary_size(self) -> int:
        return int(self.outline.get_input_embeddings().weight.shape[0])

    @functools.cached_property
    def embedding_name(self) -> str:
        embedding = self.outline.get_input_embeddings()
        return next(f"{name}.weight" for name, module in self.outline.named_modules() if module is embedding)

    @property
    def width(self) -> int:
        text = self.config.get_text_config()
        return int(getattr(text, "hidden_size", 0) or self.outline.get_input_embeddings().weight.shape[1])

    @functools.cached_property
    def parameters(self) -> int:
        return count_parameters(self.outline)

    @functools.cached_property
    def layer_parameters(self) -> tuple[int, ...]:
        return tuple(count_parameters(layer) for layer in self.layers(self.outline))

    def layers(self, network: Network) -> nn.ModuleList:
        layers: nn.ModuleList = network.get_submodule(self.layers_path)
        return layers

    def layer_of(self, tensor_name: str) -> int | None:
        """Which layer an in-memory name belongs to. None is the shell."""
        if not tensor_name.startswith(prefix := self.layers_path + "."):
            return None
        return int(tensor_name.removeprefix(prefix).partition(".")[0])

    def empty_shell(self) -> Network:
        with _weightless(), self._weightless_layers():
            return self._construct()

    def empty_layer(self, index: int) -> nn.Module:
        with _weightless():
            return self._construct_layer(index)

    def fresh_shell(self, seed: int) -> Network:
        with _seeded(seed, "shell"), self._weightless_layers():
            return self._construct(isolate_random=False)

    def fresh_layer(self, seed: int, index: int) -> nn.Module:
        """A new layer, drawn as a new model's would be. The draw depends on the seed and the index alone."""
        with _seeded(seed, index):
            layer = self._construct_layer(index)
            steps = self.layers_path.split(".")
            # Some families scale a layer's weights from a module above it.
            above = [self.outline.get_submodule(".".join(steps[:end])) for end in range(len(steps) + 1)]
            with self.in_outline(index, layer):
                internals.initialise(self.outline, [*above, *layer.modules()])
        return layer

    @contextmanager
    def in_outline(self, index: int, layer: nn.Module) -> Iterator[None]:
        layers = self.layers(self.outline)
        weightless, layers[index] = layers[index], layer
        try:
            yield
        finally:
            layers[index] = weightless

    def _construct(self, *, isolate_random: bool = True) -> Network:
        with internals.quiet(), torch.random.fork_rng(devices=[]) if isolate_random else nullcontext():
            network = model_class(self.config).from_config(
                copy.deepcopy(self.config), dtype=self.dtype, trust_remote_code=self._trust_remote_code
            )
        return network.eval()

    def _construct_layer(self, index: int) -> nn.Module:
        default = torch.get_default_dtype()
        torch.set_default_dtype(self.dtype)
        try:
            with internals.quiet():
                return self._layer_builders[index]().eval()
        finally:
            torch.set_default_dtype(default)

    @contextmanager
    def _weightless_layers(self) -> Iterator[None]:
        """Build layers without weights and, the first time, note how each was built.

        The arguments cannot be guessed: some families take more than a config and an index.
        """
        builders: list[Callable[[], nn.Module]] = []

        def wrap(kind: type[nn.Module], construct: Callable[..., None]) -> Callable[..., None]:
            def wrapped(layer: nn.Module, *args: Any, **kwargs: Any) -> None:
                if type(layer) is kind:
                    builders.append(functools.partial(kind, *args, **kwargs))
                with _weightless():
                    construct(layer, *args, **kwargs)

            return wrapped

        with ExitStack() as patches:
            for kind in self._layer_classes:
                patches.enter_context(mock.patch.object(kind, "__init__", wrap(kind, kind.__init__)))
            yield
        self._layer_builders = self._layer_builders or dict(enumerate(builders))


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _find_layers(name: str, network: Network) -> str:
    """The path of the outermost list below the decoder that is as long as the config says."""
    depth = getattr(network.config.get_text_config(), "num_hidden_layers", None)
    in_decoder = set(network.get_decoder().modules())
    paths = [
        path
        for path, module in network.named_modules()
        if isinstance(module, nn.ModuleList) and len(module) == depth and module in in_decoder
    ]
    outermost = [path for path in paths if not any(path.startswith(other + ".") for other in paths)]
    if len(outermost) != 1 or not depth:
        raise InputError(f"{name} has {len(outermost)} lists of {depth} layers, not one", UNSUPPORTED_FIX)
    return str(outermost[0])


@contextmanager
def _weightless() -> Iterator[None]:
    """Send new parameters to the meta device, but not buffers.

    Rotary tables and embedding scales are buffers that no checkpoint holds. Built on the meta device they
    would come back as uninitialised memory, and the model would run and be wrong.
    """

    def to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        if parameter.is_meta:
            return None
        return internals.left_uninitialised(nn.Parameter(parameter.to("meta"), parameter.requires_grad))

    with (
        nn.modules.module.register_module_parameter_registration_hook(to_meta),  # type: ignore[arg-type]
        _no_draw_on_meta(nn.Linear),
        _no_draw_on_meta(nn.Embedding),
    ):
        yield


def _no_draw_on_meta(kind: Any) -> AbstractContextManager[object]:
    """torch's own modules draw their first values. On the meta device that gives none, and is slow."""
    draw = kind.reset_parameters

    def draw_unless_meta(module: nn.Module) -> None:
        if not module.weight.is_meta:
            draw(module)

    return mock.patch.object(kind, "reset_parameters", draw_unless_meta)


@contextmanager
def _seeded(seed: int, part: int | str) -> Iterator[None]:
    """Draw on the CPU, so that a seed gives the same weights on every device."""
    digest = hashlib.sha256(f"{seed} {part}".encode()).digest()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int.from_bytes(digest[:7]))
        yield
