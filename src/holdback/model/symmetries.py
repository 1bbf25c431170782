"""Changes to a model's weights that leave its outputs as they are.

There is no table of families. A part is run once to see which matrices read the residual stream, which write to it,
and which norm feeds which. Each kind of change is then tried on a probe, and counts only if the output stays.
"""

import copy
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from holdback.model import replay
from holdback.model.architecture import Architecture
from holdback.model.devices import matmul
from holdback.model.internals import Network, quiet
from holdback.model.weights import Weights

_PROBE_TOKENS = 6
_TOLERANCE = 2e-3


@dataclass(frozen=True, eq=False)
class Basis:
    """A state x becomes scale · x · Q, where Q is `rotation`, or takes channel i from `order[i]` times `signs[i]`."""

    order: torch.Tensor | None = None
    signs: torch.Tensor | None = None
    rotation: torch.Tensor | None = None
    scale: float = 1.0

    def inverse(self) -> "Basis":
        order = None if self.order is None else self.order.argsort()
        signs = self.signs if self.signs is None or order is None else self.signs[order]
        return Basis(order, signs, None if self.rotation is None else self.rotation.T.contiguous(), 1 / self.scale)

    def turn(self, tensor: torch.Tensor, axis: int = -1) -> torch.Tensor:
        """Apply Q along an axis, without the scale."""
        last = tensor.movedim(axis, -1)
        if self.rotation is not None:
            last = matmul(last, self.rotation.T)
        if self.order is not None:
            last = last[..., self.order]
        if self.signs is not None:
            last = last * self.signs
        return last.movedim(-1, axis).contiguous()


@dataclass(frozen=True)
class Axis:
    """The axis of a parameter that meets the residual stream."""

    name: str
    axis: int


@dataclass
class Norm:
    name: str
    offset: float
    """The gain is the weight plus this."""
    centres: bool
    readers: list[Axis] = field(default_factory=list)
    """None read a norm whose output joins the stream."""

    def gain(self, part: nn.Module) -> torch.Tensor:
        return part.get_parameter(f"{self.name}.weight").data + self.offset

    def set_gain(self, part: nn.Module, wanted: torch.Tensor) -> None:
        """Give the norm this gain, and its readers the difference."""
        module, own = part.get_submodule(self.name), self.gain(part)
        if isinstance(bias := getattr(module, "bias", None), nn.Parameter):
            # The bias is divided by the gain, so a gain of zero must become a small one.
            own = torch.where((own.abs() < 1e-4) & (bias != 0), 1e-4, own)
            bias.data = torch.where(bias == 0, 0, bias.data * wanted / own)
        part.get_parameter(f"{self.name}.weight").data = wanted - self.offset
        for reader in self.readers:
            weight = part.get_parameter(reader.name)
            weight.data = weight.data * _along(own / wanted, reader.axis, weight.ndim)


@dataclass
class Layout:
    """How the parameters of a layer, or of the shell, meet the residual stream."""

    readers: list[Axis] = field(default_factory=list)
    writers: list[Axis] = field(default_factory=list)
    norms: list[Norm] = field(default_factory=list)
    blocks: list[tuple[list[Axis], Axis]] = field(default_factory=list)
    """Each attention or MLP, as its readers and its writer."""

    def change_basis(self, part: nn.Module, basis: Basis) -> None:
        for norm in self.norms:
            module = part.get_submodule(norm.name)
            if basis.rotation is not None:
                norm.set_gain(part, torch.ones(len(basis.rotation)))
            weight, joins = part.get_parameter(f"{norm.name}.weight"), 1.0 if norm.readers else basis.scale
            weight.data = Basis(basis.order).turn(weight.data) * joins + norm.offset * (joins - 1)
            if isinstance(bias := getattr(module, "bias", None), nn.Parameter):
                bias.data = basis.turn(bias.data) * joins
            for name in {"eps", "variance_epsilon"} & set(vars(module)):
                setattr(module, name, getattr(module, name) * basis.scale**2)
        normed = {reader for norm in self.norms for reader in norm.readers}
        scales = {reader: 1.0 if reader in normed else 1 / basis.scale for reader in self.readers}
        scales |= dict.fromkeys(self.writers, basis.scale)
        # A tied head is the embedding, and is turned once.
        for parameter, each in {part.get_parameter(each.name): each for each in scales}.items():
            parameter.data = basis.turn(parameter.data, each.axis) * scales[each]


@dataclass(frozen=True)
class Rows:
    """The rows of a parameter that belong to each neuron, head or channel."""

    name: str
    axis: int
    index: torch.Tensor
    """[units, rows of a unit]"""

    def read(self, part: nn.Module) -> torch.Tensor:
        return part.get_parameter(self.name).data.movedim(self.axis, 0)[self.index]

    def write(self, part: nn.Module, values: torch.Tensor) -> None:
        parameter = part.get_parameter(self.name)
        parameter.data = parameter.data.clone()
        parameter.data.movedim(self.axis, 0)[self.index] = values


@dataclass(frozen=True)
class Permutation:
    """Units that may change places, each within its group."""

    units: str
    rows: Sequence[Rows]
    groups: int = 1

    def draw(self, generator: torch.Generator) -> torch.Tensor:
        """No unit keeps its place, unless it is alone."""
        places = torch.arange(len(self.rows[0].index)).view(self.groups, -1)
        cycle = places.gather(1, torch.rand(places.shape, generator=generator).argsort(1))
        return places.flatten().index_put((cycle.flatten(),), cycle.roll(1, 1).flatten())

    def apply(self, part: nn.Module, order: torch.Tensor) -> None:
        for rows in self.rows:
            rows.write(part, rows.read(part)[order])


@dataclass(frozen=True)
class Scaling:
    """Units of which some rows may grow while others shrink."""

    units: str
    rows: Sequence[Rows]
    against: Sequence[Rows]
    signed: bool = True

    def draw(self, generator: torch.Generator) -> torch.Tensor:
        """No two are alike, so that none cancel by chance."""
        count = len(self.rows[0].index)
        scales = torch.logspace(1, -1, count, base=2)[torch.randperm(count, generator=generator)]
        return scales * (2 * torch.randint(2, (count,), generator=generator) - 1) if self.signed else scales

    def apply(self, part: nn.Module, scales: torch.Tensor) -> None:
        for side, factors in ((self.rows, scales), (self.against, 1 / scales)):
            for rows in side:
                values = rows.read(part)
                rows.write(part, values * _along(factors, 0, values.ndim))


class Symmetries:
    """What may be changed in one model. Layers of the same shapes are examined once. An index of None is the shell."""

    def __init__(self, weights: Weights, readable: Collection[int] | None = None) -> None:
        self.weights, architecture = weights, weights.architecture
        self._shapes: dict[int | None, object] = {None: None}
        for index, layer in enumerate(architecture.layers(architecture.outline)):
            self._shapes[index] = tuple((name, tensor.shape) for name, tensor in layer.named_parameters())
        readable = range(architecture.depth) if readable is None else readable
        self._examples = {self._shapes[index]: index for index in [*sorted(readable, reverse=True), None]}
        self._layouts: dict[object, Layout] = {}
        self._inner: dict[object, list[Permutation | Scaling]] = {}
        length = min(_PROBE_TOKENS, architecture.context_length or _PROBE_TOKENS)
        self._ids = torch.arange(2, 2 + length)[None]
        self._state = torch.randn(1, length, architecture.width, generator=torch.Generator().manual_seed(0))

    @property
    def centres(self) -> bool:
        """Whether the norms take off the mean, so that a change of basis must keep the direction of all ones."""
        return any(norm.centres for index in self._examples.values() for norm in self.layout(index).norms)

    def part(self, index: int | None, *, untied: bool = False) -> Network:
        """A new part, in float32."""
        if index is not None:
            return self.weights.layer(index).float()
        shell = self.weights.shell().float()
        if not untied or self.untied is self.weights.architecture:
            return shell
        twin, head = self.untied.empty_shell(), shell.get_output_embeddings()
        head.weight = nn.Parameter(head.weight.data)
        tensors = {name: tensor for name, tensor in shell.state_dict().items() if not tensor.is_meta}
        twin.load_state_dict(tensors, strict=False, assign=True)
        return twin

    @functools.cached_property
    def untied(self) -> Architecture:
        """The architecture with a head of its own, into which the last norm can be folded."""
        architecture = self.weights.architecture
        twin = copy.copy(architecture)
        twin.config = copy.deepcopy(architecture.config)
        if not getattr(twin.config.get_text_config(), "tie_word_embeddings", False):
            return architecture
        twin.config.tie_word_embeddings = twin.config.get_text_config().tie_word_embeddings = False
        twin.outline = twin.empty_shell()
        vars(twin).pop("parameters", None)
        return twin

    @torch.no_grad()
    def layout(self, index: int | None) -> Layout:
        if (shapes := self._shapes[index]) not in self._layouts:
            part = self.part(index)
            self._layouts[shapes] = _trace(part, self._state, lambda: self._run(part, index, self._state))
        return self._layouts[shapes]

    @torch.no_grad()
    def allows(self, basis: Basis) -> bool:
        """Whether every kind of part computes the same in this basis."""
        try:
            return all(self._allows(basis, index) for index in self._examples.values())
        except KeyError:  # A layer that uses another's keys cannot be run on its own.
            return False

    @torch.no_grad()
    def inner(self, index: int) -> list[Permutation | Scaling]:
        """The changes inside this layer that keep its output, permutations first."""
        if (shapes := self._shapes[index]) not in self._inner:
            layer, found = self.part(index), {}
            before, generator = self._run(layer, index, self._state), torch.Generator().manual_seed(0)
            heads = getattr(self.weights.architecture.config.get_text_config(), "num_attention_heads", 0)
            for readers, writer in self.layout(index).blocks:
                for change in _candidates(layer, readers, writer, heads):
                    if (key := (type(change) is Scaling, writer.name, change.units)) not in found:
                        with restoring(layer):
                            change.apply(layer, change.draw(generator))
                            if _close(self._run(layer, index, self._state), before):
                                found[key] = change
            self._inner[shapes] = [found[key] for key in sorted(found, key=lambda key: key[0])]
        return self._inner[shapes]

    def _allows(self, basis: Basis, index: int | None) -> bool:
        part = self.part(index, untied=_needs_own_head(basis))
        entering = self._entering(part, basis) if index is None else []
        before = self._run(part, index, self._state)
        self.layout(index).change_basis(part, basis)
        after = self._run(part, index, basis.turn(self._state) * basis.scale)
        if index is None:
            return _close(after, before) and all(map(_close, self._entering(part, Basis()), entering))
        return _close(after, basis.turn(before) * basis.scale)

    def _entering(self, shell: Network, basis: Basis) -> list[torch.Tensor]:
        """All that the first layer gets, with its state in this basis."""
        stream = replay.enter(self.weights.architecture, shell, self._ids)
        others = [each for each in tree_leaves(stream.calls[0]) if isinstance(each, torch.Tensor)]
        return [basis.turn(stream.hidden) * basis.scale, *(each.float().nan_to_num().clamp(-1e4) for each in others)]

    def _run(self, part: Network, index: int | None, state: torch.Tensor) -> torch.Tensor:
        """What a layer adds to the state, or the logits that the shell makes of it."""
        if index is not None:
            stream = replay.Stream(state, self._calls).fork()
            stream.step(index, part)
            return stream.hidden - state
        architecture = self.weights.architecture
        with replay.with_proxies(architecture, part, lambda *_: replay.as_layer_output(architecture, state)), quiet():
            logits: torch.Tensor = part(input_ids=self._ids, use_cache=False).logits
        return logits

    @functools.cached_property
    def _calls(self) -> list[replay.Call]:
        calls = replay.enter(self.weights.architecture, self.weights.shell(), self._ids).calls
        exact: list[replay.Call] = tree_map_only(
            torch.Tensor, lambda t: t.float() if t.is_floating_point() else t, calls
        )
        return exact


class Rebased:
    """A model's weights in another basis, made part by part. `finish` may change each part further."""

    def __init__(
        self, symmetries: Symmetries, basis: Basis | None, finish: Callable[[nn.Module, int | None], object]
    ) -> None:
        self._symmetries, self._basis, self._finish = symmetries, basis, finish
        self._untied = basis is not None and _needs_own_head(basis)
        self.architecture = symmetries.untied if self._untied else symmetries.weights.architecture

    def shell(self) -> Network:
        return self._make(None)

    def layer(self, index: int) -> nn.Module:
        return self._make(index)

    @torch.no_grad()
    def _make(self, index: int | None) -> nn.Module:
        part: nn.Module = self._symmetries.part(index, untied=self._untied)
        if self._basis is not None:
            self._symmetries.layout(index).change_basis(part, self._basis)
        self._finish(part, index)
        outline = self.architecture.outline
        outline = outline if index is None else self.architecture.layers(outline)[index]
        for name, tensor in [*outline.named_parameters(), *outline.named_buffers()]:
            owner, _, leaf = name.rpartition(".")
            own = getattr(part.get_submodule(owner), leaf)
            own.data = own.data.to(tensor.dtype)
        return part


@contextmanager
def restoring(part: nn.Module) -> Iterator[None]:
    """No change here writes into a tensor, so the old ones need only be kept."""
    saved = {parameter: parameter.data for parameter in part.parameters()}
    try:
        yield
    finally:
        for parameter, data in saved.items():
            parameter.data = data


def _needs_own_head(basis: Basis) -> bool:
    return basis.rotation is not None or basis.scale != 1


def _along(vector: torch.Tensor, axis: int, dimensions: int) -> torch.Tensor:
    return vector.view([-1 if each == axis % dimensions else 1 for each in range(dimensions)])


def _close(found: torch.Tensor, wanted: torch.Tensor) -> bool:
    return bool((found - wanted).norm() <= _TOLERANCE * wanted.norm())


def _trace(part: nn.Module, state: torch.Tensor, run: Callable[[], object]) -> Layout:
    calls: dict[str, tuple[nn.Module, torch.Tensor, torch.Tensor]] = {}

    def note(name: str, module: nn.Module, args: tuple[object, ...], output: object) -> None:
        given = args[0] if args and isinstance(args[0], torch.Tensor) else torch.zeros(0)
        calls.setdefault(name, (module, given.flatten().clone(), replay.hidden_of(output).flatten().clone()))

    with ExitStack() as hooks:
        for name, module in part.named_modules():
            if any(True for _ in module.parameters(recurse=False)) or _is_norm(module):
                hooks.enter_context(module.register_forward_hook(functools.partial(note, name)))
        run()

    layout, width = Layout(), state.shape[-1]
    streams: list[tuple[torch.Tensor, Norm | None]] = [(state.flatten(), None)]
    read: list[torch.Tensor] = []
    block: list[Axis] = []
    for name, (module, given, output) in calls.items():
        own = dict(module.named_parameters(prefix=name, recurse=False))
        weight = own.get(f"{name}.weight")
        feeding = [norm for values, norm in streams if torch.equal(values, given)]
        readers = []
        if _is_norm(module):
            if weight is None:
                streams.append((output, None))
            elif weight.shape == (width,) and not any(torch.equal(given, values) for values in read):
                layout.norms.append(_measure_norm(name, module, state))
                streams.append((output, layout.norms[-1]))
        elif isinstance(module, nn.Embedding):
            if module.embedding_dim == width:
                layout.writers.append(Axis(f"{name}.weight", 1))
        elif weight is not None and weight.ndim == 2:
            inward = 0 if type(module).__name__ == "Conv1D" else 1
            if weight.shape[inward] == width and (feeding or weight.shape[1 - inward] != width):
                readers = [Axis(f"{name}.weight", inward)]
                read.append(output)
                block += readers
            elif weight.shape[1 - inward] == width:
                layout.writers += [Axis(each, 1 - inward if own[each].ndim == 2 else 0) for each in own]
                layout.blocks.append((block, Axis(f"{name}.weight", 1 - inward)))
                block = []
        elif feeding:  # Experts, stacked in one tensor.
            inward, block = 1 if getattr(module, "is_transposed", False) else 2, []
            down = [each for each in own if "down" in each.removeprefix(name)]
            readers = [Axis(each, inward) for each in own if each not in down and own[each].ndim == 3]
            layout.writers += [Axis(each, 3 - inward if own[each].ndim == 3 else 1) for each in down]
        layout.readers += readers
        if feeding and feeding[-1] is not None:
            feeding[-1].readers += readers
    return layout


def _is_norm(module: nn.Module) -> bool:
    return "Norm" in type(module).__name__


def _measure_norm(name: str, module: nn.Module, state: torch.Tensor) -> Norm:
    with restoring(module):
        for parameter in module.parameters():
            parameter.data = torch.zeros_like(parameter)
        offset = float(module(state).any())
        module.get_parameter("weight").data += 1 - offset
        return Norm(name, offset, centres=_close(module(state + 1), module(state)))


def _candidates(layer: nn.Module, readers: list[Axis], writer: Axis, heads: int) -> Iterator[Permutation | Scaling]:
    """Guesses at how a block's rows are arranged. For each kind of change, the most general comes first."""
    parameters = dict(layer.named_parameters())

    def rows(reader: Axis, index: torch.Tensor) -> list[Rows]:
        bias = reader.name.removesuffix("weight") + "bias"
        of_weight = Rows(reader.name, 1 - reader.axis, index)
        return [of_weight, Rows(bias, 0, index)] if bias in parameters else [of_weight]

    def written(index: torch.Tensor) -> list[Rows]:
        return [Rows(writer.name, 1 - writer.axis, index)]

    inner = parameters[writer.name].shape[1 - writer.axis]
    sizes = {reader: parameters[reader.name].shape[1 - reader.axis] for reader in readers}
    if "Att" not in type(layer.get_submodule(".".join(writer.name.split(".")[:-2]))).__name__:
        each = torch.arange(inner)[:, None]
        sides = [rows(reader, each + at) for reader in readers for at in range(0, sizes[reader] - inner + 1, inner)]
        yield Permutation("neurons", [*(part for side in sides for part in side), *written(each)])
        yield from (Scaling("neurons", side, written(each), signed) for signed in (True, False) for side in sides)
        return

    size = inner // max(heads, 1)
    groups = (sum(sizes.values()) - inner) // max(2 * size, 1)
    if not groups or heads % groups or sum(sizes.values()) != (heads + 2 * groups) * size:
        return
    # Each index is [group of heads that share keys, head in the group, channel].
    shape, every = (groups, -1, size), torch.arange(sum(sizes.values()))
    by_initial = {reader.name.split(".")[-2][0]: reader for reader in readers}
    if len(readers) == 1:
        stacked = every.split([inner, groups * size, groups * size])
        interleaved = every.view(shape).split([heads // groups, 1, 1], dim=1)
        guesses = [[(readers[0], index.reshape(shape)) for index in guess] for guess in (stacked, interleaved)]
    elif set(by_initial) == set("qkv") and sizes[by_initial["q"]] == inner:
        guesses = [[(by_initial[initial], every[: sizes[by_initial[initial]]].view(shape)) for initial in "qkv"]]
    else:
        return
    out = torch.arange(inner).view(shape)
    for (query, q), (key, k), (value, v) in guesses:
        whole = [*rows(query, q.flatten(1)), *rows(key, k.flatten(1)), *rows(value, v.flatten(1))]
        if groups > 1:
            yield Permutation("heads", [*whole, *written(out.flatten(1))])
        if heads > groups:
            yield Permutation("query heads", [*rows(query, q.flatten(0, 1)), *written(out.flatten(0, 1))], groups)
        yield Scaling("values", rows(value, _by_channel(v, size)), written(_by_channel(out, size)))
        # Rotary positions mix each channel with the one half a head further on.
        periods = [size, size // 2, 1] if size % 2 == 0 else [size, 1]
        for period in periods:
            yield Scaling("queries", rows(query, _by_channel(q, period)), rows(key, _by_channel(k, period)))


def _by_channel(index: torch.Tensor, period: int) -> torch.Tensor:
    return index.reshape(len(index), -1, period).transpose(1, 2).flatten(0, 1)
