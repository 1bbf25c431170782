"""Reading an adapter's folder, as PEFT or MLX wrote it."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from holdback.core.errors import InputError
from holdback.model.source import ADAPTER_CONFIG, Source
from holdback.model.tensors import PLAIN_DTYPES, TensorFiles, Tensors, TensorsInMemory

MERGE_FIX = "Merge it into its base with PEFT's merge_and_unload, save that, and give the new folder."
_RESTORE_FIX = "Give the adapter as PEFT saved it, with the base that it was trained on."
_MLX_FIX = "Merge it into its unquantised base with `mlx_lm.fuse`, and give the new folder."
_REFUSED_OPTIONS = {
    "alora_invocation_tokens": "an activated LoRA",
    "arrow_config": "an Arrow router",
    "layer_replication": "a LoRA with replicated layers",
    "megatron_config": "a Megatron LoRA",
    "use_qalora": "QA-LoRA",
}
_PLAIN_OPTIONS = {"use_rslora", "eva_config", "loftq_config", "runtime_config"}
_PLAIN_STARTS = {"gaussian", "eva", "orthogonal", "nora", "mica"}
"""The other initialisations, such as PiSSA's, also change the base."""
_VARIANT_OPTIONS = {"lora_bias", "target_parameters", "trainable_token_indices", "token_indices"}
_LARGEST_SETTING = 2**32
_TENSOR_FILE = re.compile(r".*\.(safetensors|bin|pt|pth|ckpt|npz|npy|pkl)", re.IGNORECASE)
_NOT_THE_MODELS = re.compile(
    r"(adapter_model|(\d+_)?adapters|pytorch_model_fsdp|v(alue)?_head|custom_checkpoint"
    r"|(.*[_.-])?(training_args|optim|optimizer|scheduler|sampler|dataloader|rng|random_states)|((grad|amp)_)?scaler"
    r"|(recipe|trainer|training)_state)"
    r"([_-](states?|dict|rank|world|size|of|\d+))*\.\w+"
)
"""The adapter again, a value head, and a trainer's own state."""
_WHOLE_WEIGHTS = re.compile(r"(pytorch_)?model\.(safetensors|bin)|.*-\d+-of-\d+\.(safetensors|bin)")


@dataclass(frozen=True)
class Adapter:
    name: str
    config: Mapping[str, Any]
    """In PEFT's terms, as are the names of `tensors`."""
    tensors: Tensors
    dtypes: frozenset[torch.dtype]
    """The precisions in which it was saved."""
    from_mlx: bool = False

    @property
    def variant_options(self) -> list[str]:
        """The options that make it more than a plain LoRA. One that PEFT adds later will be named like these."""
        return [
            key
            for key, value in self.config.items()
            if value and key not in _PLAIN_OPTIONS
            if key in _VARIANT_OPTIONS or key.startswith("use_") or key.endswith("_config")
        ]

    def misfit(self, why: str) -> InputError:
        fix = _MLX_FIX if self.from_mlx else _RESTORE_FIX
        return InputError(f"The adapter {self.name} does not fit its base: {why}", fix)


def read_adapter(source: Source, *, allow_pickle: bool, uses_patterns: bool = True) -> Adapter:
    """Refuses what the config alone rules out, before any base is downloaded.

    Without `uses_patterns` its regular expressions are not even compiled, which for a stranger's could take hours.
    """
    config = source.read_json(ADAPTER_CONFIG)
    if source.has_mlx_adapter:
        return _read_mlx_adapter(source, config)
    _refuse_other_kinds(source.name, config)
    if not _is_well_formed(config, uses_patterns):
        raise InputError(f"{ADAPTER_CONFIG} of {source.name} is not valid", "Restore the file that PEFT wrote.")
    tensors = _read_tensors(source, allow_pickle)
    return Adapter(source.name, config, tensors, _dtypes_of(tensors))


def refuse_other_tensors(source: Source) -> None:
    """Some trainers save the embeddings, norms or projector that they trained in a file of their own."""
    others = [
        name
        for name in source.listing()
        if "/" not in name and not name.startswith(".")
        if _TENSOR_FILE.fullmatch(name) and not _NOT_THE_MODELS.fullmatch(name)
    ]
    # A folder with a config of its own is another model or a checkpoint.
    others += [
        f"{path.parent.name}/{path.name}"
        for path in source.folder.glob("[!.]*/*.safetensors")
        if not any(path.parent.glob("*config.json")) and not _NOT_THE_MODELS.fullmatch(path.name)
        if not path.parent.name.startswith("checkpoint")
    ]
    if others and source.has_weights():
        others = [name for name in others if not _WHOLE_WEIGHTS.fullmatch(name) and name != "consolidated.safetensors"]
    if others:
        raise InputError(
            f"{source.name} holds {min(others)} beside its adapter. If those tensors were trained too, the adapter "
            "alone is another model",
            "Merge both into the base with the tool that trained them, or move that file away if it is no part of "
            "the model.",
        )


def _refuse_other_kinds(name: str, config: Mapping[str, Any]) -> None:
    kind, task, start = config.get("peft_type"), config.get("task_type"), config.get("init_lora_weights")
    if kind is None:
        raise InputError(
            f"{name} is an adapter that neither PEFT nor MLX wrote: its {ADAPTER_CONFIG} has no peft_type",
            "Merge it into its base with the tool that trained it, and give the new folder.",
        )
    if kind not in ("LORA", "TRAINABLE_TOKENS"):
        learned_prompt = isinstance(kind, str) and re.search("PROMPT|PREFIX|P_TUNING|CPT|CARTRIDGE", kind)
        fix = "Give its base: this kind changes no weight." if learned_prompt else MERGE_FIX
        raise InputError(f"{name} is an adapter of the kind {kind!s:.40}, and holdback reads LoRA", fix)
    if task not in (None, "CAUSAL_LM"):
        raise InputError(f"{name} is an adapter for the task {task!s:.40}", "Give one for CAUSAL_LM.")
    if isinstance(start, str) and start.lower() not in _PLAIN_STARTS:
        raise InputError(f"{name} was initialised by {start:.40}, which also changes the base", MERGE_FIX)
    for key, what in _REFUSED_OPTIONS.items():
        if config.get(key):
            raise InputError(f"{name} is {what} ({key}), which holdback does not read", MERGE_FIX)


def _is_well_formed(config: Mapping[str, Any], uses_patterns: bool) -> bool:
    try:
        patterns = {**(config.get("rank_pattern") or {}), **(config.get("alpha_pattern") or {})}
        if uses_patterns:
            for key in ("target_modules", "exclude_modules"):
                if isinstance(config.get(key), str):
                    re.compile(config[key])
            for pattern in patterns:
                re.compile(f"({pattern})")
        return (
            isinstance(config.get("exclude_modules") or [], list | str)
            and all(map(math.isfinite, (config.get("lora_alpha", 8), *patterns.values())))
            and isinstance(config.get("modules_to_save") or [], list)
        )
    except (TypeError, ValueError, OverflowError, RecursionError, re.error):
        return False


def _read_mlx_adapter(source: Source, config: Mapping[str, Any]) -> Adapter:
    """MLX keeps both matrices transposed, and gives the scale itself."""
    kind = "dora" if config.get("use_dora") else config.get("fine_tune_type", "lora")
    if kind != "lora":
        raise InputError(f"{source.name} is an MLX fine-tune of the type {kind!s:.40}, not a plain LoRA", _MLX_FIX)
    settings = config.get("lora_parameters")
    settings = settings if isinstance(settings, dict) else {}
    rank: Any = settings.get("rank")
    scale: Any = settings.get("scale")
    # Early releases, which wrote `lora_layers`, differ in whether alpha counts.
    is_early = "lora_layers" in config and settings.get("alpha", rank) != rank
    are_numbers = isinstance(rank, int) and isinstance(scale, int | float)
    if not are_numbers or is_early or not all(abs(each) < _LARGEST_SETTING for each in (rank, scale)):
        raise InputError(f"{source.name} is an MLX adapter whose lora_parameters do not give its scale", _MLX_FIX)
    saved = _read_tensors(source, allow_pickle=False)
    tensors = {}
    for name, tensor in saved.read(saved.names).items():
        module, _, matrix = name.rpartition(".")
        if matrix not in ("lora_a", "lora_b") or tensor.dim() != 2:
            raise InputError(f"{source.name} is an MLX adapter with more than a plain LoRA ({name})", _MLX_FIX)
        tensors[f"{module}.lora_{matrix[-1].upper()}.weight"] = tensor.T.contiguous()
    as_peft = {"peft_type": "LORA", "r": rank, "lora_alpha": scale * rank}
    return Adapter(source.name, as_peft, TensorsInMemory(tensors), _dtypes_of(saved), from_mlx=True)


def _read_tensors(source: Source, allow_pickle: bool) -> Tensors:
    tensors = TensorFiles([source.adapter_file(allow_pickle=allow_pickle)])
    if not tensors.names:
        raise InputError(f"The adapter {source.name} holds no tensors", "Gather a sharded model before saving it.")
    return tensors


def _dtypes_of(tensors: Tensors) -> frozenset[torch.dtype]:
    return frozenset(tensor.dtype for tensor in tensors.read(tensors.names).values()) & PLAIN_DTYPES
