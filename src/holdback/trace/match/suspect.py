"""Opening a suspect's weights, in whatever form they circulate. None of its own code is ever run."""

import functools
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from holdback.auditing.served import tokens_of
from holdback.core.errors import InputError, RunError
from holdback.model.alignment import Alignment, align
from holdback.model.architecture import Architecture
from holdback.model.batches import Row
from holdback.model.config import read_tokenizer
from holdback.model.dequantise import DequantisedTensors, UnreadFormat
from holdback.model.devices import dtype_name
from holdback.model.gguf_file import GgufFile, is_gguf
from holdback.model.gguf_tensors import GgufMatrices, GgufTensors, WithGgufLora
from holdback.model.internals import Network
from holdback.model.opening import Model, open_model
from holdback.model.source import ADAPTER_CONFIG, NeedsOwnCodeError, Source, locate
from holdback.model.tensors import PLAIN_DTYPES, TensorFiles
from holdback.model.weights import Checkpoint, Weights
from holdback.trace.match.pairing import Matrices, MatricesOf, shared_tokens

_IN_A_LAYER = re.compile(r"(?P<list>.*?)\.(?P<index>\d+)\.(?P<name>.+)")
_MODEL_FILE = re.compile(r".*\.(safetensors|bin|pt|pth|ckpt|pkl|onnx|index\.json)|(adapter_)?config\.json")
_EMBEDDING = re.compile(r"(embed_tokens|embed_in|wte|word_embeddings|tok_embeddings|embeddings?)\.weight$")


class LooseMatrices:
    def __init__(self, source: Source, *, allow_pickle: bool) -> None:
        paths = source.weight_files(allow_pickle=allow_pickle)
        _refuse_two_models(source, paths)
        self._tensors = DequantisedTensors(source, TensorFiles(paths))
        self._source_name = source.name
        lists: dict[str, dict[int, dict[str, str]]] = {}
        for name in self._tensors.names:
            if parts := _IN_A_LAYER.fullmatch(name):
                lists.setdefault(parts["list"], {}).setdefault(int(parts["index"]), {})[parts["name"]] = name
        # A model for images too has a second list of layers, and a second embedding.
        of_text = [layers for name, layers in lists.items() if not re.search("vision|visual|audio", name)]
        embeddings = [name for name in self._tensors.names if _EMBEDDING.search(name)]
        embeddings = [name for name in embeddings if not re.search("vision|visual|audio|position|type", name)]
        if not of_text or not embeddings or self._tensors[embeddings[0]].dim() != 2:
            raise InputError(
                f"{source.name} holds no embedding and layers that holdback recognises",
                "If it is a language model, serve it and match its address.",
            )
        layers = max(of_text, key=len)
        self._layers = [layers[index] for index in sorted(layers)]
        self._embedding = embeddings[0]
        self.depth = len(self._layers)
        self.width = self.embedding().shape[1]
        # Packed tensors are refused now, and not only if the widths agree.
        self.layer(self.depth // 2)

    def layer(self, index: int) -> dict[str, torch.Tensor]:
        return {within: self._plain(name) for within, name in self._layers[index].items()}

    def embedding(self) -> torch.Tensor:
        return self._plain(self._embedding)

    def _plain(self, name: str) -> torch.Tensor:
        tensor = self._tensors[name]
        # Old checkpoints hold their attention mask, as whole numbers.
        if tensor.dim() > 1 and tensor.dtype not in PLAIN_DTYPES and not name.endswith(".bias"):
            raise UnreadFormat(self._source_name, f"{name} is {str(tensor.dtype).removeprefix('torch.')}")
        return tensor


@dataclass(frozen=True, eq=False)
class Renumbered:
    """A model with each token's rows at the owner's id for it. The other rows are zero, which `align` passes over."""

    weights: Weights
    ids: Mapping[int, int]
    """From the owner's id to this model's."""

    @property
    def architecture(self) -> Architecture:
        return self.weights.architecture

    def shell(self) -> Network:
        shell = self.weights.shell()
        # A tied head's rows must move only once.
        ends = (shell.get_input_embeddings(), shell.get_output_embeddings())
        for parameter in {id(each): each for end in ends for each in end.parameters()}.values():
            moved = torch.zeros_like(parameter.data)
            moved[list(self.ids)] = parameter.data[list(self.ids.values())]
            parameter.data = moved
        return shell

    def layer(self, index: int) -> torch.nn.Module:
        return self.weights.layer(index)


@dataclass(frozen=True, eq=False, kw_only=True)
class Suspect:
    owner: Model
    matrices: Matrices
    weights: Weights | None
    """None if only its matrices could be read. It can then be neither aligned nor run."""
    tokens: Sequence[bytes | None]
    model: Model | None = None
    """If it was opened as a whole model, with a tokenizer."""
    notes: tuple[str, ...] = ()
    base_is_assumed: bool = False
    """True for an adapter whose own base is out of reach, and which was applied to the owner's."""
    other_models: tuple[str, ...] = ()
    """GGUF files beside the weights that were read."""

    @property
    def alignment(self) -> Alignment | None:
        return self._alignment_by_token or self._alignment_by_id

    @property
    def is_renumbered(self) -> bool:
        """Whether `aligned` has the owner's token ids in place of its own."""
        return self._alignment_by_token is not None

    @functools.cached_property
    def _alignment_by_id(self) -> Alignment | None:
        if self.weights is None or self.matrices.width != self.owner.architecture.width:
            return None
        return align(self.weights, self.owner.weights)

    @functools.cached_property
    def _alignment_by_token(self) -> Alignment | None:
        """For a vocabulary that was shuffled or trimmed. None unless that shows a relation which the ids hide."""
        by_id = self._alignment_by_id
        if self.weights is None or by_id is None or by_id.outcome != "unrelated":
            return None
        size = self.weights.architecture.vocabulary_size
        ids = shared_tokens(tokens_of(self.owner.tokenizer)[:size], self.tokens[:size])
        if len(ids) < 2 * self.matrices.width or all(own == theirs for own, theirs in ids.items()):
            return None
        by_token = align(Renumbered(self.weights, ids), self.owner.weights)
        return None if by_token.outcome == "unrelated" else by_token

    @property
    def aligned(self) -> Weights | None:
        """With its permutations, scalings and rotations undone, if that could be tried."""
        if self.alignment is None or self.alignment.published is self.weights:
            return None
        return self.alignment.published

    def equals_the_owner(self) -> bool:
        """In every tensor: a model that was tuned only in its head, norms or experts has its base's other matrices."""
        owner, depth = self.owner.weights, self.owner.architecture.depth
        if self.matrices.depth != depth:
            return False
        for version in (self.weights, self.aligned):
            if version is None:
                continue
            same_layers = all(_same(owner.layer(index), version.layer(index)) for index in range(depth))
            if same_layers and _same(owner.shell(), version.shell()):
                return True
        return False

    def reads_like_the_owner(self, rows: Sequence[Row]) -> bool:
        assert self.weights
        own, used = tokens_of(self.owner.tokenizer), {token for row in rows for token in row}
        if max(used) >= min(len(self.tokens), self.weights.architecture.vocabulary_size):
            return False
        return all(own[token] == self.tokens[token] or None in (own[token], self.tokens[token]) for token in used)


def is_text_file(name: str) -> bool:
    path = Path(name).expanduser()
    return os.path.isfile(path) and not is_gguf(name) and not _MODEL_FILE.fullmatch(path.name)  # noqa: PTH113


def open_suspect(name: str, owner: Model, ancestors: Sequence[Model] = ()) -> Suspect:
    """`ancestors` are the owner's model's. An adapter whose own base is out of reach is applied to the first."""
    if is_gguf(name):
        file = GgufFile(name)
        return _gguf_lora(file, owner, ancestors) if file.is_adapter else _gguf_model(file, owner)
    source = locate(name)
    suspect = _adapter(source, owner, ancestors) if source.has_adapter else _model_or_matrices(source, owner)
    if others := _gguf_files(source):
        note = f"These files were not read: {', '.join(others)}."
        return replace(suspect, notes=(*suspect.notes, note), other_models=tuple(others))
    return suspect


def _model_or_matrices(source: Source, owner: Model) -> Suspect:
    _refuse_gguf_on_hub(source)
    try:
        return _whole_model(source, owner)
    except (InputError, RunError) as error:
        # Whatever is wrong with the files themselves is raised again from here.
        matrices = LooseMatrices(source, allow_pickle=owner.options.allow_pickle)
        note = f"Only its matrices were read, since it cannot be built as a model here: {error.cause}."
        return Suspect(owner=owner, matrices=matrices, weights=None, tokens=_tokens_in(source), notes=(note,))


def _gguf_model(file: GgufFile, owner: Model) -> Suspect:
    tensors = GgufTensors(file, owner.architecture)
    if tensors.is_whole:
        weights = Checkpoint(owner.architecture, tensors)
        return Suspect(owner=owner, matrices=MatricesOf(weights), weights=weights, tokens=file.tokens())
    note = (
        "Only its matrices and embedding were read: it has other tensors than your model, or holdback does not know "
        f"how llama.cpp converts the family {file.family!r:.40}."
    )
    return Suspect(owner=owner, matrices=GgufMatrices(file), weights=None, tokens=file.tokens(), notes=(note,))


def _gguf_lora(file: GgufFile, owner: Model, ancestors: Sequence[Model]) -> Suspect:
    if not ancestors:
        raise InputError(
            f"{file.name} is a LoRA, which is only a change to some base", "Name your model's base with --base."
        )
    base = ancestors[0]
    weights = WithGgufLora(file, base.weights)
    return Suspect(
        owner=owner,
        matrices=MatricesOf(weights),
        weights=weights,
        tokens=tokens_of(base.tokenizer),
        notes=(f"It is a LoRA, and was applied to {base.source.name}.",),
        base_is_assumed=True,
    )


def _whole_model(source: Source, owner: Model) -> Suspect:
    owner_has_code = owner.options.trust_remote_code and "auto_map" in owner.config_json
    if owner_has_code and "auto_map" in source.config_json():
        # A suspect's code is a stranger's, and could read the secret. The owner's code runs its weights instead.
        files = TensorFiles(source.weight_files(allow_pickle=owner.options.allow_pickle))
        weights = Checkpoint(owner.architecture, DequantisedTensors(source, files, owner.architecture.outline))
        # Tensors of another shape show only when they are loaded.
        weights.shell()
        weights.layer(owner.architecture.depth - 1)
        return Suspect(owner=owner, matrices=MatricesOf(weights), weights=weights, tokens=tokens_of(owner.tokenizer))
    return _as_suspect(_open(source, owner, fallback_base=None), owner)


def _adapter(source: Source, owner: Model, ancestors: Sequence[Model]) -> Suspect:
    try:
        model = _open(source, owner, fallback_base=ancestors[0].source.name if ancestors else None)
    except NeedsOwnCodeError as error:
        raise InputError(error.cause, "A suspect's own code is never run. Serve it, and match its address.") from error
    suspect, beneath = _as_suspect(model, owner), model.weights_source
    assumed = beneath.folder != source.folder and beneath.name != source.adapter_base()
    known = [source.folder, *(each.source.folder for each in ancestors)]
    if any(beneath.folder.samefile(folder) for folder in known):
        return replace(suspect, base_is_assumed=assumed)
    _refuse_namesake(source, beneath)
    note = f"It is an adapter that names {beneath.name} as its base, so those weights were judged with it."
    return replace(suspect, notes=(*suspect.notes, note), base_is_assumed=assumed)


def _open(source: Source, owner: Model, *, fallback_base: str | None) -> Model:
    tokenizer = None
    if not source.has_tokenizer():
        home = owner.source if owner.source.has_tokenizer() else owner.weights_source
        tokenizer = owner.options.tokenizer or str(home.folder)
    options = replace(
        owner.options,
        dtype=dtype_name(owner.architecture.dtype),
        stream=True,
        trust_remote_code=False,
        tokenizer=tokenizer,
        fallback_base=fallback_base,
        dequantise=True,
    )
    return open_model(source.name, options)


def _as_suspect(model: Model, owner: Model) -> Suspect:
    weights, tokens = model.weights, tokens_of(model.tokenizer)
    return Suspect(
        owner=owner,
        matrices=MatricesOf(weights),
        weights=weights,
        tokens=tokens,
        model=model,
        notes=model.notes,
    )


def _tokens_in(source: Source) -> Sequence[bytes | None]:
    try:
        return tokens_of(read_tokenizer(source, trust_remote_code=False))
    except InputError:
        return ()


def _gguf_files(source: Source) -> list[str]:
    return sorted(name for name in source.listing() if name.endswith(".gguf") and "mmproj" not in name)


def _refuse_two_models(source: Source, paths: list[Path]) -> None:
    """Either could be a decoy, so the matrices of one do not stand for the folder."""
    for shards in source.other_sets_of_shards(paths):
        if TensorFiles(shards).digest() != TensorFiles(paths).digest():
            raise InputError(
                f"{source.name} holds two different models: one in {paths[0].name}, and one in {shards[0].name}",
                "Put each in a folder of its own, and match both.",
            )


def _refuse_gguf_on_hub(source: Source) -> None:
    """A repository usually holds many quantisations, and one is enough."""
    if source.repository is None or source.has_weights():
        return
    if files := _gguf_files(source):
        raise InputError(
            f"{source.name} holds GGUF files",
            f"Download one with all its parts, as with `hf download {source.repository} {shlex.quote(files[-1])} "
            "--local-dir suspect`, and give that file.",
        )


def _refuse_namesake(adapter: Source, beneath: Source) -> None:
    """A stranger's `./model` would be the owner's own folder here, or a customer's copy, and would accuse them."""
    named = Path(adapter.read_json(ADAPTER_CONFIG).get("base_model_name_or_path") or "")
    if beneath.repository is None and (adapter.repository is not None or not named.is_absolute()):
        raise InputError(
            f"The adapter {adapter.name} names the folder {named} as its base, and here that is {beneath.folder}, "
            "which need not be what it was trained on",
            f"If it is, write its full path into a local copy's {ADAPTER_CONFIG}. If it is public, give it as --base.",
        )


def _same(first: torch.nn.Module, second: torch.nn.Module) -> bool:
    theirs = second.state_dict()
    return all(
        name in theirs and own.shape == theirs[name].shape and torch.allclose(own, theirs[name], rtol=1e-5, atol=1e-7)
        for name, own in first.state_dict().items()
        if not own.is_meta
    )
