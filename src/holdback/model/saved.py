"""A model as training left it, made to agree with itself. Each repair is noted for the user."""

import copy
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from holdback.core.errors import InputError
from holdback.core.option_groups import LoadOptions
from holdback.model import internals
from holdback.model.adapter_files import Adapter
from holdback.model.architecture import Architecture
from holdback.model.config import QUANTISATION_KEYS, quantised, read_config
from holdback.model.dequantise import DequantisedTensors
from holdback.model.devices import choose_device, choose_dtype, dtype_name
from holdback.model.lora import MergedTensors, NotPlainLora
from holdback.model.peft_merge import merge_with_peft
from holdback.model.source import Source
from holdback.model.tensors import PLAIN_DTYPES, RenamedTensors, TensorFiles, Tensors, without_wrappers
from holdback.model.weights import Checkpoint

_TRAINING_ONLY = re.compile(r"(^|\.)(v_head|value_head|medusa_heads?)\.|\._extra_state$|^n_averaged$")
"""Value heads, draft heads and bookkeeping. None takes part in the logits."""


class TwoModelsError(InputError):
    """A folder holds two different sets of weights, so neither can stand for it."""


class SavedModel:
    """A config and tensors that `Checkpoint` can take as they are."""

    def __init__(self, source: Source, options: LoadOptions) -> None:
        self.source, self._options, self._name = source, options, source.name
        self._config = read_config(source, trust_remote_code=options.trust_remote_code)
        self.config_json = source.config_json()
        self.notes: list[str] = []
        settings = [part.pop(key, None) for part in _parts(self.config_json) for key in QUANTISATION_KEYS]
        must_be_plain = any(settings) and not options.dequantise
        if must_be_plain and source.is_packed_on_hub():
            raise quantised(source.name)
        self._build()
        paths = source.weight_files(allow_pickle=options.allow_pickle)
        self.config_json.pop("transformers_weights", None)
        self.tensors: Tensors = TensorFiles(paths)
        self._refuse_second_model(paths)
        if options.dequantise:
            self.tensors = DequantisedTensors(source, self.tensors, self.architecture.outline)
        self._unwrap()
        if must_be_plain:
            self._require_plain()
        self._follow_embedding()
        self._follow_head()

    def merged_with(self, adapter: Adapter) -> MergedTensors:
        try:
            return MergedTensors(self.architecture, self.tensors, adapter)
        except NotPlainLora as error:
            variant = str(error)
        trusted = self._options.trust_remote_code
        on_cpu = Architecture(
            self._name, self._config, device=torch.device("cpu"), dtype=torch.float32, trust_remote_code=trusted
        )
        whole_tensors = merge_with_peft(Checkpoint(on_cpu, self.tensors), adapter, variant)
        return MergedTensors(self.architecture, self.tensors, whole_tensors)

    def apply(self, adapter: Adapter) -> None:
        self.tensors = merged = self.merged_with(adapter)
        self._name = self.architecture.name = adapter.name
        self.config_json = with_dtype(self.config_json, merged.dtype)
        if merged.vocabulary_size != self.architecture.vocabulary_size:
            self._change(vocab_size=merged.vocabulary_size)
        if merged.unties:
            self._change(tie_word_embeddings=False)
            self.notes.append(
                "The adapter changes the tied head and embedding differently, so they were kept apart, as when it runs."
            )

    def _refuse_second_model(self, paths: list[Path]) -> None:
        """save_pretrained leaves an earlier single file beside new shards, and programs differ in which they read."""
        for shards in self.source.other_sets_of_shards(paths):
            if TensorFiles(shards).digest() != self.tensors.digest():
                raise TwoModelsError(
                    f"{self._name} holds two different models: one in {paths[0].name}, and one in {shards[0].name}",
                    "Move away the files that are left from an earlier save.",
                )

    def _build(self) -> None:
        device = choose_device(self._options.device)
        dtype = choose_dtype(self._options.dtype, device, self._config.dtype)
        trusted = self._options.trust_remote_code
        self.architecture = Architecture(
            self._name, self._config, device=device, dtype=dtype, trust_remote_code=trusted
        )

    def _change(self, **fields: object) -> None:
        self.config_json = with_fields(self.config_json, **fields)
        for part in (self._config, self._config.get_text_config()):
            for key, value in fields.items():
                if hasattr(part, key):
                    setattr(part, key, value)
        self._build()

    def _strangers(self, names: Collection[str]) -> set[str]:
        outline = self.architecture.outline
        in_memory = internals.names_in_memory(outline, names)
        unknown = internals.without_ignorable(outline, {*in_memory.values()} - outline.state_dict().keys())
        return {name for name in names if in_memory[name] in unknown}

    def _unwrap(self) -> None:
        """Undo what torch.compile, DDP, FSDP, Lightning and TRL do to a state dict."""
        names = self.tensors.names
        if not (strangers := self._strangers(names)):
            return
        if unmerged := next((name for name in names if re.search(r"\.lora_(embedding_)?[AB]\b", name)), None):
            raise InputError(
                f"{self._name} was saved with its LoRA unmerged among the weights ({unmerged})",
                "Save it through PEFT: save_pretrained for the adapter alone, or merge_and_unload first.",
            )
        extra = sorted(name for name in strangers if _TRAINING_ONLY.search(name))
        kept = [name for name in names if name not in extra]
        origins = {without_wrappers(name): name for name in kept}
        # A wrapper holds the model as an attribute of any name, so every tensor starts with that.
        while self._strangers(origins) and len({name.partition(".")[0] for name in origins}) == 1:
            origins = {name.partition(".")[2]: origin for name, origin in origins.items()}
            if "" in origins:
                return
        if len(origins) != len(kept) or self._strangers(origins):
            return
        self.tensors = RenamedTensors(self.tensors, origins)
        if renamed := next(((origin, name) for name, origin in origins.items() if name != origin), None):
            self.notes.append(
                "A training wrapper's prefix was taken off the tensors: {} is read as {}.".format(*renamed)
            )
        if extra:
            others = f" and {len(extra) - 1} more" if len(extra) > 1 else ""
            self.notes.append(f"Tensors that only training uses were left out: {extra[0]}{others}.")

    def _require_plain(self) -> None:
        outline, names = self.architecture.outline, self.tensors.names
        parameters = dict(outline.named_parameters(remove_duplicate=False))
        weights = [name for name, loaded in internals.names_in_memory(outline, names).items() if loaded in parameters]
        if self._strangers(names) or any(self.tensors[name].dtype not in PLAIN_DTYPES for name in weights):
            raise quantised(self._name)
        self.notes.append("config.json says quantised, but the tensors are plain floats and were read as they are.")

    def _on_disk(self) -> dict[str, str]:
        in_memory = internals.names_in_memory(self.architecture.outline, self.tensors.names)
        return {loaded: name for name, loaded in in_memory.items()}

    def _follow_embedding(self) -> None:
        """Tokens were added, and the base's config was copied over the new one."""
        if (name := self._on_disk().get(self.architecture.embedding_name)) is None or self.tensors[name].dim() != 2:
            return
        if (rows := len(self.tensors[name])) > (stated := self.architecture.vocabulary_size):
            self._change(vocab_size=rows)
            self.notes.append(f"config.json says {stated:,} tokens, but the embedding has {rows:,}, and all were used.")

    def _follow_head(self) -> None:
        on_disk = self._on_disk()
        for head, embedding in internals.ties(self.architecture.outline).items():
            if embedding == self.architecture.embedding_name and head in on_disk and embedding in on_disk:
                first, second = self.tensors[on_disk[head]], self.tensors[on_disk[embedding]]
                if not torch.equal(first.to(second.dtype), second):
                    self._change(tie_word_embeddings=False)
                    self.notes.append(
                        "config.json ties the head to the embedding, but the files hold another head, which was used."
                    )
                    return


def with_fields(config_json: dict[str, Any], **fields: object) -> dict[str, Any]:
    """A multimodal config keeps these with its text model, and may repeat them at the top."""
    changed = copy.deepcopy(config_json)
    parts = _parts(changed)
    for part in parts:
        part |= {k: v for k, v in fields.items() if part is parts[-1] or k in part or k == "tie_word_embeddings"}
    return changed


def with_dtype(config_json: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    changed = copy.deepcopy(config_json)
    for part in _parts(changed):
        part |= {key: dtype_name(dtype) for key in ("dtype", "torch_dtype") if key in part}
    return changed


def _parts(config_json: dict[str, Any]) -> list[dict[str, Any]]:
    text = config_json.get("text_config")
    return [config_json, text] if isinstance(text, dict) else [config_json]
