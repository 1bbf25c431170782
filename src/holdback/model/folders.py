"""Writing a model as an ordinary Hugging Face folder, a shard at a time. A crash leaves none that looks whole."""

import json
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import torch
from transformers.dynamic_module_utils import get_relative_import_files

from holdback.core.errors import InputError
from holdback.core.files import cannot_write, write_text
from holdback.core.tensor_files import write_tensors
from holdback.model import internals
from holdback.model.config import is_idle_tower
from holdback.model.opening import Model
from holdback.model.private_settings import without_private_settings
from holdback.model.saved import with_dtype, with_fields
from holdback.model.source import Source, ask_if_public
from holdback.model.tensors import TensorFiles, Tensors
from holdback.model.tokenizer_files import PROCESSOR_TEMPLATE_FILE, SETTINGS_FILE, write_settings, write_tokenizer
from holdback.model.weights import Weights

NamedTensors = Iterable[tuple[str, torch.Tensor]]
SHARD_BYTES = 512 * 2**20
_SETTINGS_FILES = (
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
)
"""Chosen by name, since a training folder holds much else."""
_LICENCE = re.compile(
    r"((MODEL_)?LICEN[CS]E([-_.](MODEL|CODE))?|NOTICE|USE_POLICY|COPYING)(\.txt|\.md)?", re.IGNORECASE
)


def write_model(
    model: Model,
    target: Path,
    weights: Weights | NamedTensors,
    *,
    card: str,
    bases: Sequence[str] = (),
    shard_bytes: int = SHARD_BYTES,
    mode: int = 0o777,
) -> None:
    """Other weights for `model`, with its config, tokenizer and auxiliary files. `target` must not exist.

    `weights` is any `Weights` of its architecture, written in that precision, or tensors named as in
    `model.weights.files`. `card` is the Markdown of the model card, whose header names `bases`.
    """
    embedding = model.architecture.embedding_name
    heads = {head for head, tied in internals.ties(model.architecture.outline).items() if tied == embedding}
    with appearing_whole(target, mode) as folder:
        files = write_shards(
            weights if isinstance(weights, Iterable) else _named_like(model, weights), folder, shard_bytes
        )
        write_index(folder, files)
        written = TensorFiles(files)
        on_disk = {v: k for k, v in internals.names_in_memory(model.architecture.outline, written.names).items()}
        config = dict(model.config_json)
        if embedding in on_disk:
            rows = written[on_disk[embedding]]
            config = with_dtype(config, rows.dtype)
            if any(not torch.equal(written[on_disk[head]].to(rows.dtype), rows) for head in heads & on_disk.keys()):
                config = with_fields(config, tie_word_embeddings=False)
        write_auxiliary_files(model, folder, config)
        write_card(folder, card, library="transformers", bases=bases)


def tensors_of(weights: Weights) -> Iterator[tuple[str, torch.Tensor]]:
    """Named as `save_pretrained` would name them, with the shell or one layer in memory at a time."""
    architecture = weights.architecture
    shell = {k: v for k, v in weights.shell().state_dict().items() if architecture.layer_of(k) is None}
    for follower, leader in internals.ties(architecture.outline).items():
        if follower in shell and leader in shell and torch.equal(shell[follower], shell[leader]):
            del shell[follower]
    yield from internals.as_on_disk(architecture.outline, shell).items()
    del shell
    for index in range(architecture.depth):
        layer = weights.layer(index).state_dict(prefix=f"{architecture.layers_path}.{index}.")
        yield from internals.as_on_disk(architecture.outline, dict(layer)).items()


def _named_like(model: Model, weights: Weights) -> Iterator[tuple[str, torch.Tensor]]:
    """Where only the text model of a multimodal one was built, its place in the whole and the rest come back."""
    own, left = model.weights.files, set(model.weights.files.names)
    for name, tensor in tensors_of(weights):
        inside = name.replace("model.", "model.language_model.", 1)
        left.discard(name := inside if inside in left else name)
        yield name, tensor
    yield from stream(own, sorted(filter(is_idle_tower, left)))


def stream(tensors: Tensors, names: Iterable[str] | None = None) -> Iterator[tuple[str, torch.Tensor]]:
    return ((name, tensors[name]) for name in (tensors.names if names is None else names))


def write_shards(tensors: NamedTensors, folder: Path, shard_bytes: int, stem: str = "model") -> list[Path]:
    """`STEM-00001-of-0000N.safetensors`. A tensor larger than a shard gets one of its own."""
    paths: list[Path] = []
    shard: dict[str, torch.Tensor] = {}
    storages: set[int] = set()
    room = shard_bytes

    def flush() -> None:
        paths.append(folder / f"{stem}-{len(paths) + 1:05}.safetensors")
        write_tensors(paths[-1], shard, format="pt")
        shard.clear()
        storages.clear()

    for name, tensor in tensors:
        if tensor.nbytes > room and shard:
            flush()
            room = shard_bytes
        # safetensors refuses two names for the same memory, as tied or unstacked tensors are.
        storage = tensor.untyped_storage().data_ptr()
        shard[name] = tensor.detach().clone() if storage in storages else tensor.detach()
        storages.add(storage)
        room -= tensor.nbytes
    if shard:
        flush()
    return [path.rename(path.with_stem(f"{path.stem}-of-{len(paths):05}")) for path in paths]


def write_index(folder: Path, shards: Sequence[Path]) -> None:
    """Makes the shards those that `from_pretrained` loads."""
    homes = {name: path.name for path in shards for name in TensorFiles([path]).names}
    index = {"metadata": {"total_size": sum(path.stat().st_size for path in shards)}, "weight_map": homes}
    write_text(folder / "model.safetensors.index.json", json.dumps(index, indent=2))


def write_auxiliary_files(model: Model, folder: Path, config_json: Mapping[str, Any] | None = None) -> None:
    """The config, tokenizer, processor, licence and trusted code.

    A file keeps its bytes unless the model no longer agrees with it, or it names a local path or a credential.
    """
    for source in (model.weights_source, model.source):
        for path in source.folder.iterdir():
            if path.is_file() and (path.name in _SETTINGS_FILES or _LICENCE.fullmatch(path.name)):
                shutil.copyfile(path, folder / path.name)
    config = config_json or model.config_json
    if config == model.weights_source.config_json():
        shutil.copyfile(model.weights_source.folder / "config.json", folder / "config.json")
    else:
        write_settings(folder / "config.json", config)
    write_tokenizer_and_code(model, folder)
    processor_template = model.weights_source.folder / PROCESSOR_TEMPLATE_FILE
    has_template = model.tokenizer.chat_template is not None or (folder / PROCESSOR_TEMPLATE_FILE).exists()
    if processor_template.is_file() and not has_template:
        shutil.copyfile(processor_template, folder / PROCESSOR_TEMPLATE_FILE)
    vocabulary = model.tokenizer.get_vocab()
    for path in folder.glob("*config.json"):
        settings = Source(model.source.name, folder).read_json(path.name)
        cleaned = without_private_settings(settings, vocabulary)
        if cleaned != settings and not (path.name == SETTINGS_FILE and _is_public_already(path, model)):
            write_settings(path, cleaned)


def write_tokenizer_and_code(model: Model, folder: Path) -> None:
    """The code comes first, since the tokenizer is read back and may need it."""
    for path in own_code(model):
        shutil.copyfile(path, folder / path.name)
    trusted = model.options.trust_remote_code
    write_tokenizer(model.tokenizer, folder, beneath=model.weights_source, trust_remote_code=trusted)


def write_card(folder: Path, text: str, *, library: str, bases: Sequence[str] = ()) -> None:
    header = hub.ModelCardData(library_name=library, pipeline_tag="text-generation", base_model=[*bases] or None)
    write_text(folder / "README.md", f"---\n{header.to_yaml()}\n---\n\n{text.strip()}\n")


def refuse_to_overwrite(path: Path) -> None:
    if path.exists() or path.is_symlink():
        raise InputError(f"{path} exists, and weights are never overwritten", "Delete it, or choose another --out.")


@contextmanager
def appearing_whole(path: Path, mode: int = 0o777) -> Iterator[Path]:
    """Yields an empty folder, which becomes `path` once it is filled."""
    refuse_to_overwrite(path)
    partial = path.with_name(f".{path.name}.partial")
    try:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(mode, parents=True)
        yield partial
        # safetensors makes its files for their owner alone, whatever the umask.
        for shard in partial.glob("*.safetensors"):
            shard.chmod(partial.stat().st_mode & 0o666)
        partial.rename(path)
    except OSError as error:
        raise cannot_write(path, error) from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _is_public_already(path: Path, model: Model) -> bool:
    """Many tokenizers on the hub name their maker's folders, which are no secret of this owner's."""
    for source in (model.source, model.weights_source):
        original = source.folder / path.name
        if source.repository and original.is_file() and original.read_bytes() == path.read_bytes():
            return ask_if_public(source.name) == "hub-public"
    return False


def own_code(model: Model) -> list[Path]:
    """The modules that the config, the tokenizer and the processor name, and those that they import."""
    if not model.options.trust_remote_code:
        return []
    tokenizer = Source(model.source.name, Path(model.tokenizer.name_or_path))
    places = [(model.weights_source, name) for name in ("config.json", *_SETTINGS_FILES)]
    modules = []
    for source, name in [*places, (tokenizer, SETTINGS_FILE)]:
        if (source.folder / name).is_file():
            named = (source.folder / f"{module}.py" for module in _modules_in(source.read_json(name).get("auto_map")))
            modules += [path for path in named if path.is_file() and path.parent == source.folder]
    return [*modules, *(Path(name) for path in modules for name in get_relative_import_files(path))]


def _modules_in(auto_map: object) -> list[str]:
    if isinstance(auto_map, str):
        return [auto_map.rpartition(".")[0]]
    if isinstance(auto_map, dict):
        return _modules_in(list(auto_map.values()))
    return [module for item in auto_map for module in _modules_in(item)] if isinstance(auto_map, list) else []
