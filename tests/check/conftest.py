import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.support.hub import local_hub


@pytest.fixture
def hub(tmp_path):
    with local_hub(tmp_path / "hub-cache") as started:
        yield started


@pytest.fixture
def tuned(tmp_path):
    """Writes a copy of a tiny llama with these layers changed, and a card that names `parent`."""

    def write(source, name, layers, parent=None):
        folder = shutil.copytree(source, tmp_path / name)
        tensors = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
        for index in layers:
            tensors[f"model.layers.{index}.mlp.up_proj.weight"] *= 1.25
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        (folder / "README.md").unlink(missing_ok=True)
        if parent:
            (folder / "README.md").write_text(f"---\nbase_model: {parent}\n---\n")
        return folder

    return write
