"""The files that travel with a model's weights. They are chosen by name: a training folder holds much else."""

import shutil
from pathlib import Path

from transformers import GenerationConfig
from transformers.dynamic_module_utils import get_relative_import_files

from holdback.errors import InputError, first_line
from holdback.model.internals import Network, quiet
from holdback.model.opening import Model
from holdback.model.source import Source

_COPIED = ("config.json", "generation_config.json", "LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE", "NOTICE.txt")


def save_companions(model: Model, target: Path) -> None:
    folder = model.source.folder
    for path in [*(folder / name for name in _COPIED), *_own_code(model)]:
        if path.is_file():
            shutil.copyfile(path, target / path.name)
    with quiet():
        model.tokenizer.save_pretrained(target)


def read_defaults(network: Network, source: Source) -> None:
    """What `from_pretrained` sets besides the weights."""
    network.name_or_path = network.config.name_or_path = str(source.folder)
    if (source.folder / "generation_config.json").is_file():
        try:
            with quiet():
                network.generation_config = GenerationConfig.from_pretrained(source.folder)
        except (OSError, ValueError, TypeError) as error:
            raise InputError(
                f"generation_config.json of {source.name} is not valid ({first_line(error)})",
                "Correct it in the original model, and split that again.",
            ) from error


def _own_code(model: Model) -> list[Path]:
    if not model.options.trust_remote_code:
        return []
    classes = (model.source.read_json("config.json").get("auto_map") or {}).values()
    named = [model.source.folder / f"{name.rpartition('.')[0]}.py" for name in classes if isinstance(name, str)]
    modules = [path for path in named if path.is_file() and path.parent == model.source.folder]
    return [*modules, *(Path(name) for path in modules for name in get_relative_import_files(path))]
