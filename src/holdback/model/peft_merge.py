"""The variants of LoRA, such as DoRA, merged by PEFT itself. That holds the whole model in memory, in float32."""

import dataclasses
import importlib.util
import re
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from holdback.core.errors import InputError, first_line, missing_extra
from holdback.model import internals
from holdback.model.adapter_files import MERGE_FIX, Adapter
from holdback.model.architecture import Architecture
from holdback.model.devices import free_bytes
from holdback.model.internals import Network
from holdback.model.source import ADAPTER_CONFIG
from holdback.model.tensors import TensorsInMemory
from holdback.model.weights import Checkpoint

_PREFIX = "base_model.model."
_PROBE_TOKENS = 16
_TOLERANCE = 1e-3
"""Of the logits' largest size. Rounding gives about a thousandth of this."""


@torch.no_grad()
def merge_with_peft(base: Checkpoint, adapter: Adapter, variant: str) -> Adapter:
    """A plain adapter that holds, whole, each tensor that `adapter` changes. `base` is in float32."""
    if adapter.from_mlx:
        raise adapter.misfit(f"holdback reads only plain LoRA from MLX, and this uses {variant}")
    if importlib.util.find_spec("peft") is None:
        raise missing_extra("lora", f"The adapter {adapter.name} is more than a plain LoRA ({variant:.80}), so it")
    with warnings.catch_warnings(), internals.quiet(), torch.random.fork_rng(devices=[]):
        # What PEFT warns of is checked here.
        warnings.simplefilter("ignore")
        config = _config_of(adapter)
        network = _whole_network(base, adapter, variant)
        try:
            merged = _merge(network, config, adapter)
        except InputError:
            raise
        except Exception as error:  # PEFT raises whatever a config or a tensor that does not fit leads it to.
            raise adapter.misfit(f"PEFT could not merge it ({first_line(error, 120)})") from error
    changed = _changed_tensors(merged, base)
    # Naming a module as saved keeps a tied one from sharing its tensor.
    whole = {"modules_to_save": [name.rpartition(".")[0] for name in changed]}
    return Adapter(adapter.name, whole, TensorsInMemory(changed), adapter.dtypes)


def _config_of(adapter: Adapter) -> Any:
    import peft

    kind = peft.LoraConfig if adapter.config["peft_type"] == "LORA" else peft.TrainableTokensConfig
    known = {field.name for field in dataclasses.fields(kind) if field.init}
    for option in adapter.variant_options:
        if option not in known:
            raise InputError(
                f"{adapter.name} is an unknown variant of LoRA ({option:.40}) to PEFT {peft.__version__}",
                "Upgrade PEFT, or merge the adapter with the tool that trained it.",
            )
    try:
        return kind(**{key: value for key, value in adapter.config.items() if key in known - {"runtime_config"}})
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{ADAPTER_CONFIG} of {adapter.name} is not valid ({first_line(error, 120)})",
            "Restore the file that PEFT wrote.",
        ) from error


def _whole_network(base: Checkpoint, adapter: Adapter, variant: str) -> Network:
    architecture = base.architecture
    needed, free = architecture.parameters * 4, free_bytes(torch.device("cpu"))
    if needed > free:
        raise InputError(
            f"The adapter {adapter.name} is more than a plain LoRA ({variant:.80}), so PEFT merges it in memory, "
            f"which takes {needed / 2**30:.1f} GiB of the {free / 2**30:.1f} GiB that are free",
            MERGE_FIX,
        )
    network = base.shell()
    for index in range(architecture.depth):
        architecture.layers(network)[index] = base.layer(index)
    # A parameter may be mapped from the base's file, and PEFT merges in place.
    for parameter in network.parameters():
        parameter.data = parameter.data.clone()
    if (size := _vocabulary_size(architecture, adapter)) != architecture.vocabulary_size:
        network.resize_token_embeddings(size, mean_resizing=False)
        # So that a new row which the adapter does not hold is noticed.
        for module in (network.get_input_embeddings(), network.get_output_embeddings()):
            module.weight[architecture.vocabulary_size :] = torch.nan
    return network


def _vocabulary_size(architecture: Architecture, adapter: Adapter) -> int:
    embedding = re.escape(architecture.embedding_name.removesuffix(".weight"))
    for key in adapter.tensors.names:
        if re.search(rf"{embedding}\.((base_layer|token_adapter|modules_to_save)\.)*weight$", key):
            return len(adapter.tensors[key])
    return max([architecture.vocabulary_size, *(index + 1 for index in _trained_tokens(adapter))])


def _trained_tokens(adapter: Adapter) -> list[int]:
    named = adapter.config.get("trainable_token_indices") or adapter.config.get("token_indices") or []
    lists = named.values() if isinstance(named, dict) else [named]
    return [index for each in lists if isinstance(each, list) for index in each if isinstance(index, int)]


def _merge(network: Network, config: Any, adapter: Adapter) -> Network:
    import peft

    ends = network.get_input_embeddings(), network.get_output_embeddings()
    size = len(ends[0].weight)
    probe = torch.tensor([[*torch.linspace(0, size - 1, _PROBE_TOKENS).long().tolist(), *_trained_tokens(adapter)[:8]]])
    tuned = peft.get_peft_model(network, config).eval()
    if adapter.config.get("lora_bias"):
        _refuse_bias_without_place(tuned, adapter)
    saved = {_key_for_peft(key): tensor for key, tensor in adapter.tensors.read(adapter.tensors.names).items()}
    report = peft.set_peft_model_state_dict(tuned, saved)
    if report.unexpected_keys:
        raise adapter.misfit(f"PEFT has no place for {min(report.unexpected_keys).removeprefix(_PREFIX)}")
    if missing := [key for key in report.missing_keys if ".lora_" in key]:
        raise adapter.misfit(f"it lacks {min(missing).removeprefix(_PREFIX)}, which its config calls for")
    running = network(probe).logits
    if not running.isfinite().all():
        raise adapter.misfit("its logits are not finite, as when tokens were added and their rows not saved")
    # PEFT would add the changes of a tied head and embedding to both, which is not how the adapter runs.
    if ends[0].weight is ends[1].weight:
        ends[1].weight = nn.Parameter(ends[1].weight.clone())
    merged = tuned.merge_and_unload()
    if not (merged(probe).logits - running).abs().max() <= _TOLERANCE * running.abs().max():
        raise InputError(
            f"PEFT's merge of {adapter.name} gives other logits than the adapter does, so no weights equal it",
            "If you will serve the merged model, save that with merge_and_unload and give the new folder.",
        )
    return merged


def _refuse_bias_without_place(tuned: nn.Module, adapter: Adapter) -> None:
    for name, module in tuned.named_modules():
        if name.endswith(".base_layer") and getattr(module, "bias", True) is None:
            raise InputError(
                f"{adapter.name} adds a bias (lora_bias) to modules that have none, so no weights of its base's "
                "architecture equal it",
                "Train the adapter without lora_bias.",
            )


def _key_for_peft(key: str) -> str:
    path = re.sub(r"^(_orig_mod\.|module\.|base_model\.model\.)+", "", key)
    return _PREFIX + re.sub(r"\.default(?=\.|$)", "", path)


def _changed_tensors(merged: Network, base: Checkpoint) -> Mapping[str, torch.Tensor]:
    """Laid out as the base's files are. Tied tensors are always among them, since either may have changed alone."""
    outline, files = base.architecture.outline, base.files
    stored: dict[str, list[str]] = {}
    for on_disk, name in internals.names_in_memory(outline, files.names).items():
        stored.setdefault(name, []).append(on_disk)
    tied = {name for pair in internals.ties(outline).items() for name in pair}
    changed = {}
    for name, tensor in merged.state_dict().items():
        places = stored.get(name, [])
        if name in tied:
            changed[name] = tensor
        elif places and name not in places and internals.is_converted(outline, places[0]):
            parts = internals.as_on_disk(outline, {name: tensor})
            changed |= {k: v for k, v in parts.items() if k not in places or not _is_same(v, files[k])}
        elif not places or not _is_same(tensor, files[places[0]]):
            changed[name] = tensor
    return changed


def _is_same(tensor: torch.Tensor, stored: torch.Tensor) -> bool:
    return torch.equal(tensor, stored.to(tensor.dtype))
