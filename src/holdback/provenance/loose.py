"""The matrices of a folder that cannot be built as a model, as when it needs its own code or names them otherwise."""

import re

import torch

from holdback.errors import InputError
from holdback.model.dequantise import DequantisedTensors, UnreadFormat
from holdback.model.source import Source
from holdback.model.tensors import PLAIN_DTYPES, TensorFiles

_IN_A_LAYER = re.compile(r"(?P<list>.*?)\.(?P<index>\d+)\.(?P<name>.+)")
_EMBEDDING = re.compile(r"(embed_tokens|embed_in|wte|word_embeddings|tok_embeddings|embeddings?)\.weight$")


class LooseMatrices:
    def __init__(self, source: Source, *, allow_pickle: bool) -> None:
        self._tensors = DequantisedTensors(source, TensorFiles(source.weight_files(allow_pickle=allow_pickle)))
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
