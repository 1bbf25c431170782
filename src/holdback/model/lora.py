"""A PEFT adapter as changes to its base's tensors, made as each tensor is read. PEFT itself is not needed."""

import functools
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from holdback.errors import InputError
from holdback.model import internals
from holdback.model.architecture import Architecture
from holdback.model.config import is_idle_tower, quantised
from holdback.model.source import ADAPTER_CONFIG, Source
from holdback.model.tensors import PLAIN_DTYPES, TensorFiles, Tensors, without_wrappers

_MERGE_FIX = "Merge it into its base with PEFT's merge_and_unload, save that, and give the new folder."
_RESTORE_FIX = "Give the adapter as PEFT saved it, with the base that it was trained on."
_REFUSED_OPTIONS = {
    "alora_invocation_tokens": "an activated LoRA",
    "arrow_config": "an Arrow router",
    "kasa_config": "KaSA",
    "layer_replication": "a LoRA with replicated layers",
    "megatron_config": "a Megatron LoRA",
    "monteclora_config": "MonteCLoRA",
    "use_bdlora": "a block-diagonal LoRA",
    "use_qalora": "QA-LoRA",
}
_HARMLESS_OPTIONS = {"auto_mapping", "eva_config", "loftq_config", "runtime_config", "velora_config"}
_PLAIN_STARTS = {"gaussian", "eva", "orthogonal", "nora", "mica"}
"""The other initialisations, such as PiSSA's, also change the base."""
_KEY = re.compile(
    r"(?P<module>.+?)\.(?:(?P<lora>lora_(?:embedding_)?[AB]|lora_magnitude_vector)(?:\.default)?(?:\.(?P<end>weight|bias))?"
    r"|(?:token_adapter\.)?(?P<tokens>trainable_tokens_delta)(?:\.default)?)"
)


@dataclass(frozen=True)
class Adapter:
    name: str
    config: Mapping[str, Any]
    tensors: Tensors

    def scale(self, module: str, rank: int) -> float:
        def setting(patterns: str, default: str) -> Any:
            matches = (v for k, v in (self.config.get(patterns) or {}).items() if re.match(rf"(.*\.)?({k})$", module))
            return next(matches, self.config.get(default, 8))

        if (stated := setting("rank_pattern", "r")) != rank:
            raise self.misfit(f"{module} has rank {rank}, and {ADAPTER_CONFIG} says {stated}")
        return float(
            setting("alpha_pattern", "lora_alpha") / (math.sqrt(rank) if self.config.get("use_rslora") else rank)
        )

    def token_indices(self, module: str) -> list[int]:
        named = self.config.get("trainable_token_indices") or self.config.get("token_indices") or []
        return named if isinstance(named, list) else next((v for k, v in named.items() if module.endswith(k)), [])

    def has_own_copy(self, parameter: str) -> bool:
        modules = [*(self.config.get("modules_to_save") or ()), *(self.config.get("modules_to_tie") or ())]
        return any(f"{module}." in parameter for module in modules)

    def misfit(self, why: str) -> InputError:
        return InputError(f"The adapter {self.name} does not fit its base: {why}", _RESTORE_FIX)


def read_adapter(source: Source, *, allow_pickle: bool) -> Adapter:
    """Refuses what the config alone rules out, before any base is downloaded."""
    config = source.read_json(ADAPTER_CONFIG)
    kind, task, start = config.get("peft_type"), config.get("task_type"), config.get("init_lora_weights")
    if kind not in ("LORA", "TRAINABLE_TOKENS"):
        learned_prompt = isinstance(kind, str) and re.search("PROMPT|PREFIX|P_TUNING|CPT|CARTRIDGE", kind)
        fix = "Give its base: this kind changes no weight." if learned_prompt else _MERGE_FIX
        raise InputError(f"{source.name} is an adapter of the kind {kind!s:.40}, and holdback reads LoRA", fix)
    if task not in (None, "CAUSAL_LM"):
        raise InputError(f"{source.name} is an adapter for the task {task!s:.40}", "Give one for CAUSAL_LM.")
    if isinstance(start, str) and start.lower() not in _PLAIN_STARTS:
        raise InputError(f"{source.name} was initialised by {start:.40}, which also changes the base", _MERGE_FIX)
    for key, value in config.items():
        # A variant that PEFT adds later will have such a name, and must not pass as a plain LoRA.
        is_variant = key.startswith("use_") or key.endswith("_config") or key in _REFUSED_OPTIONS
        if value and is_variant and key not in {"use_rslora", "use_dora", *_HARMLESS_OPTIONS}:
            what = _REFUSED_OPTIONS.get(key, "an unknown variant of LoRA")
            raise InputError(f"{source.name} is {what} ({key:.40}), which holdback does not read", _MERGE_FIX)
    if not _is_well_formed(config):
        raise InputError(f"{ADAPTER_CONFIG} of {source.name} is not valid", "Restore the file that PEFT wrote.")
    tensors = TensorFiles([source.adapter_file(allow_pickle=allow_pickle)])
    if not tensors.names:
        raise InputError(f"The adapter {source.name} holds no tensors", "Gather a sharded model before saving it.")
    return Adapter(source.name, config, tensors)


def _is_well_formed(config: Mapping[str, Any]) -> bool:
    try:
        patterns = {**(config.get("rank_pattern") or {}), **(config.get("alpha_pattern") or {})}
        tokens = config.get("trainable_token_indices") or config.get("token_indices") or []
        lists = (config.get(key) or [] for key in ("modules_to_save", "modules_to_tie", "target_parameters"))
        return (
            all(re.compile(f"({pattern})") for pattern in patterns)
            and all(map(math.isfinite, (config.get("lora_alpha", 8), *patterns.values())))
            and all(
                type(i) is int for part in (tokens.values() if isinstance(tokens, dict) else [tokens]) for i in part
            )
            and all(isinstance(names, list) for names in lists)
        )
    except (TypeError, re.error):
        return False


@dataclass
class _Change:
    """What the adapter does to one parameter. Tensors are given by their keys in the adapter's file."""

    module: str = ""
    start: str | None = None
    """The base's tensor, saved again since it was resized or trained. A tied parameter shares it."""
    own: str | None = None
    """A trained copy, which a tied parameter does not share."""
    tokens: str | None = None
    token_indices: list[int] = field(default_factory=list)
    lora: dict[str, str] = field(default_factory=dict)
    """A, B and, for DoRA, the magnitude. For a bias, A and B's bias."""
    layer: nn.Module | None = None


class MergedTensors(Tensors):
    """What PEFT's merge and `save_pretrained` would write, in the wider of the base's and the adapter's precision."""

    def __init__(self, architecture: Architecture, base: Tensors, adapter: Adapter) -> None:
        self._outline, self._base, self._adapter = architecture.outline, base, adapter
        self._decoder = architecture.layers_path.rpartition(".")[0]
        self.notes: list[str] = []
        expected, prefix = self._outline.state_dict(), f"{self._outline.base_model_prefix}."
        in_memory = internals.names_in_memory(self._outline, base.names)
        loaded = {k: v for k, v in in_memory.items() if v in expected or is_idle_tower(k)}
        is_converted = functools.partial(internals.is_converted, self._outline)
        unprefixed = {v: torch.empty(0) for k, v in loaded.items() if v == prefix + k and not is_converted(k)}
        saved = internals.as_on_disk(self._outline, unprefixed)
        self._origins = {v if v in saved else k: k for k, v in loaded.items()}
        """For each name here, the name in the base. Old buffers are gone, and a missing prefix is back."""
        self._in_memory = {name: loaded[origin] for name, origin in self._origins.items()}
        self._on_disk = {name: on_disk for on_disk, name in self._in_memory.items()}
        self._ties = internals.ties(self._outline)
        for pair in self._ties.items():
            self._add_tied(*pair)
        self._changes: dict[str, _Change] = {}
        self._stacked: set[str] = set()
        """Changed parameters, such as experts, that lie otherwise on disk. They go by their names in memory."""
        self._unstack = functools.lru_cache(2)(self._unstacked)
        embedding = self._on_disk.get(architecture.embedding_name)
        if embedding is None:
            raise adapter.misfit(f"{architecture.name} has no {architecture.embedding_name}")
        dtypes = {base[self._origins[embedding]].dtype}
        dtypes |= {tensor.dtype for tensor in adapter.tensors.read(adapter.tensors.names).values()} & PLAIN_DTYPES
        if not dtypes <= PLAIN_DTYPES:
            raise quantised(architecture.name)
        self.dtype = functools.reduce(torch.promote_types, dtypes)
        self._sort_keys()
        self.unties = self._settle_ties(embedding)
        self.vocabulary_size = len(self[embedding])

    @property
    def names(self) -> list[str]:
        return sorted(self._origins)

    def read(self, names: Iterable[str]) -> dict[str, torch.Tensor]:
        return {name: self._merged(name) for name in names}

    def _add_tied(self, *pair: str) -> None:
        """Until `_settle_ties`, both of two tied parameters have a name."""
        if present := next((self._on_disk[name] for name in pair if name in self._on_disk), None):
            for name in {*pair} - self._on_disk.keys():
                (on_disk,) = internals.as_on_disk(self._outline, {name: torch.empty(0)})
                self._on_disk[name], self._in_memory[on_disk] = on_disk, name
                self._origins[on_disk] = self._origins[present]

    def _sort_keys(self) -> None:
        """Give every tensor of the adapter its place. One that has none is an error."""
        adapter, modules, places = self._adapter, dict(self._outline.named_modules(remove_duplicate=False)), {}
        for key in adapter.tensors.names:
            path = re.sub(r"^(base_model\.model\.)+", "", without_wrappers(key))
            if not (parts := _KEY.fullmatch(path)):
                name = re.sub(r"\.(original_module|token_adapter|modules_to_save(\.default)?)(?=\.)", "", path)
                shared = ".original_module." in path or not adapter.has_own_copy(name)
                places[key] = name, "start" if shared else "own", name.rpartition(".")[0]
            elif parts["tokens"]:
                places[key] = f"{parts['module']}.weight", "tokens", parts["module"]
            else:
                role = "magnitude" if "magnitude" in parts["lora"] else parts["lora"][-1]
                module = parts["module"]
                target = self._targeted_parameter(module, key.count(".base_layer"))
                places[key] = target or f"{module}.{parts['end'] or 'weight'}", role, target or module
        in_memory = internals.names_in_memory(self._outline, {name for name, _, _ in places.values()})
        for name, loaded in in_memory.items():
            # A multimodal model can be tuned as its text model alone.
            if loaded not in self._on_disk and (inside := self._decoder + name.removeprefix("model")) in self._on_disk:
                in_memory[name] = inside
        for key, (name, role, module) in places.items():
            change = self._changes.setdefault(self._place(name, in_memory[name]), _Change(module))
            change.layer = modules.get(in_memory[name].rpartition(".")[0])
            if role in ("A", "B", "magnitude"):
                change.lora[role], change.module = key, module
            else:
                setattr(change, role, key)
            if role == "tokens":
                change.token_indices = adapter.token_indices(module)
        for name, change in self._changes.items():
            if name.endswith(".bias") and change.lora:
                weight = self._changes.get(name.removesuffix("bias") + "weight", _Change())
                change.lora |= {"A": weight.lora["A"]} if "A" in weight.lora else {}
            elif change.lora and bool(adapter.config.get("use_dora")) != ("magnitude" in change.lora):
                raise adapter.misfit(f"use_dora and the tensors of {change.module} disagree")
            if change.lora and not {"A", "B"} <= change.lora.keys():
                raise adapter.misfit(f"{change.module} has only one of LoRA's two matrices")

    def _targeted_parameter(self, module: str, depth: int) -> str | None:
        """With `target_parameters`, a key names no parameter: each has a wrapper around those of the earlier ones."""
        if not (targets := self._adapter.config.get("target_parameters")):
            return None
        try:
            own = [
                f"{module}.{name}" for name, _ in self._outline.get_submodule(module).named_parameters(recurse=False)
            ]
        except AttributeError:
            return None
        chosen = [name for name in own if any(f".{name}".endswith(f".{target}") for target in targets)]
        return chosen[-1 - depth] if depth < len(chosen) else None

    def _place(self, name: str, in_memory: str) -> str:
        # An adapter from before experts were stacked names them as the files do.
        if name in self._origins and name != in_memory:
            return name
        if in_memory not in self._on_disk:
            raise self._adapter.misfit(f"the base has no {name}")
        if internals.is_converted(self._outline, self._on_disk[in_memory]) and in_memory not in self._origins:
            self._stacked.add(in_memory)
            return in_memory
        return self._on_disk[in_memory]

    def _settle_ties(self, embedding: str) -> bool:
        """Whether the head has come apart from the embedding. If not, it needs no tensor of its own."""
        apart = False
        for pair in self._ties.items():
            if not all(name in self._on_disk for name in pair):
                continue
            follower, leader = (self._on_disk[name] for name in pair)
            if follower in self._changes or leader in self._changes:
                first, second = (self._changes.setdefault(name, _Change()) for name in (follower, leader))
                first.start, second.start = first.start or second.start, second.start or first.start
                if second.tokens and not (first.tokens or first.own):
                    first.tokens, first.token_indices = second.tokens, second.token_indices
                kept_tied = self._adapter.config.get("ensure_weight_tying") and (second.own or second.lora)
                if not kept_tied and not torch.equal(self[follower], self[leader]):
                    if leader != embedding:
                        raise self._adapter.misfit(f"it unties {follower} from {leader}")
                    apart = True
                    if first.lora or second.lora:
                        self.notes.append(
                            "The adapter changes the tied head and embedding differently. They were kept apart, as "
                            "when the adapter runs; PEFT's merge would give another model."
                        )
                    continue
            del self._origins[follower]
        return apart

    def _merged(self, name: str) -> torch.Tensor:
        tensor = self._base[self._origins[name]]
        if (stored := tensor.dtype) not in PLAIN_DTYPES:
            return tensor
        if (stacked := self._in_memory[name]) in self._stacked:
            start, delta = (parts.get(name) for parts in self._unstack(stacked))
            if start is None and delta is None:
                raise self._adapter.misfit(f"{stacked} cannot be laid out as the base's files are")
            tensor = (tensor if start is None else start).float() + (0 if delta is None else delta)
        if change := self._changes.get(name):
            tensor = self._changed(name, tensor, change)
        # Some families keep a few tensors in float32 whatever the rest is in.
        return tensor.to(torch.promote_types(stored, self.dtype))

    def _unstacked(self, name: str) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
        """Stacking only moves numbers, so a change can be taken apart in place of the base being put together."""
        change, shape = self._changes[name], self._outline.get_parameter(name).shape
        saved = change.own or change.start
        start = {name: self._adapter.tensors[saved]} if saved else {}
        delta = {name: self._delta(change, shape)} if change.lora else {}
        return internals.as_on_disk(self._outline, start), internals.as_on_disk(self._outline, delta)

    def _changed(self, name: str, tensor: torch.Tensor, change: _Change) -> torch.Tensor:
        saved = self._adapter.tensors
        if key := change.own or change.start:
            tensor = saved[key]
        if not tensor.is_floating_point():
            return tensor
        tensor = tensor.to(torch.promote_types(tensor.dtype, torch.float32), copy=True)
        if change.tokens:
            tensor = self._with_tokens(name, tensor, change.token_indices, saved[change.tokens])
        if change.lora:
            tensor += self._delta(change, tensor.shape)
        if key := change.lora.get("magnitude"):
            by_column = isinstance(change.layer, (nn.Embedding, Conv1D))
            norm = torch.linalg.norm(tensor.T if by_column else tensor, dim=1)
            if saved[key].numel() != len(norm):
                raise self._adapter.misfit(f"{key} has another shape than {name}")
            factor = saved[key].flatten().float() / norm
            tensor *= factor if by_column else factor[:, None]
        return tensor

    def _with_tokens(self, name: str, tensor: torch.Tensor, indices: list[int], rows: torch.Tensor) -> torch.Tensor:
        if rows.shape != (len(indices), *tensor.shape[1:]) or min(indices, default=-1) < 0:
            raise self._adapter.misfit(f"the trained tokens of {name} are not those that {ADAPTER_CONFIG} lists")
        added = {index for index in indices if index >= len(tensor)}
        if added and max(added) >= len(tensor) + len(added):
            raise self._adapter.misfit(f"{name} was resized, and the adapter holds only some of the new rows")
        tensor = torch.cat([tensor, tensor.new_zeros(len(added), *tensor.shape[1:])]) if added else tensor
        return tensor.index_copy_(0, torch.tensor(indices), rows.to(tensor.dtype))

    def _delta(self, change: _Change, shape: torch.Size) -> torch.Tensor:
        a, b = (self._adapter.tensors[change.lora[role]].float() for role in "AB")
        if isinstance(change.layer, nn.modules.conv._ConvNd) and change.layer.groups == 1 and b.dim() > 2:
            delta, rank = (b.flatten(1) @ a.flatten(1)).view(len(b), *a.shape[1:]), len(a)
        elif a.dim() == 2 and b.dim() == 1:
            delta, rank = b.clone(), len(a)
        elif a.dim() != 2 or b.dim() != 2 or len(a) != b.shape[1] or not a.numel():
            raise self._adapter.misfit(f"the matrices of {change.module} have shapes {[*a.shape]} and {[*b.shape]}")
        elif len(shape) == 3 and len(a) % shape[0] == 0:
            rank = len(a) // shape[0]
            # PEFT's versions differ in which side is the input, which only a square matrix leaves open.
            transposed = getattr(change.layer, "is_transposed", False) if shape[1] == shape[2] else len(b) != shape[1]
            pattern = "ore,eri->eio" if transposed else "ore,eri->eoi"
            delta = torch.einsum(pattern, b.reshape(len(b), rank, -1), a.reshape(shape[0], rank, -1))
        else:
            # PEFT goes by the layer's class too, whatever fan_in_fan_out says.
            delta, rank = (b @ a).T if isinstance(change.layer, (nn.Embedding, Conv1D)) else b @ a, len(a)
        if delta.shape != shape:
            raise self._adapter.misfit(f"it changes {change.module} by {[*delta.shape]}, and the base has {[*shape]}")
        return delta.mul_(self._adapter.scale(change.module, rank))
