"""The calls into transformers' private loading code. Nothing else in holdback makes any.

They are why the version of transformers has an upper bound.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, TypeAlias

import torch
from torch import nn
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.modeling_utils import LoadStateDictConfig
from transformers.utils import logging

Network: TypeAlias = Any
"""A transformers causal language model, or a weightless outline of one."""


@contextmanager
def quiet() -> Iterator[None]:
    """Hold back transformers' bars and warnings: what they warn of is an error here, or does not apply."""
    # Setting a logger's own level visits every logger in the process, which costs as much as a small model's step.
    logger = logging.get_logger()
    levels = {handler: handler.level for handler in logger.handlers}
    propagates = logger.propagate
    bars = logging.is_progress_bar_enabled()
    for handler, level in levels.items():
        handler.setLevel(max(level, logging.ERROR))
    logger.propagate = False
    logging.disable_progress_bar()
    try:
        yield
    finally:
        for handler, level in levels.items():
            handler.setLevel(level)
        logger.propagate = propagates
        if bars:
            logging.enable_progress_bar()


def names_in_memory(network: Network, names_on_disk: Iterable[str]) -> dict[str, str]:
    """Translate names as `from_pretrained` would. Several on disk may fuse into one in memory."""
    mapping = get_model_conversion_mapping(network)
    renamings = [entry for entry in mapping if isinstance(entry, loading.WeightRenaming)]
    converters = [entry for entry in mapping if isinstance(entry, loading.WeightConverter)]
    expected, prefix = network.state_dict(), network.base_model_prefix
    translated = {}
    for name in names_on_disk:
        renamed, _ = loading.rename_source_key(name, renamings, converters, prefix, expected)
        translated[name] = name if renamed not in expected and name in expected else renamed
    return translated


def is_converted(network: Network, name_on_disk: str) -> bool:
    """Whether loading changes more than the tensor's name, as when it stacks experts."""
    mapping = get_model_conversion_mapping(network)
    renamings = [entry for entry in mapping if isinstance(entry, loading.WeightRenaming)]
    converters = [entry for entry in mapping if isinstance(entry, loading.WeightConverter)]
    return loading.rename_source_key(name_on_disk, renamings, converters)[1] is not None


def as_on_disk(network: Network, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Name and lay out tensors as `save_pretrained` would."""
    # Loading records the conversions that it used, and one part uses only some.
    network._weight_conversions = None
    return dict(loading.revert_weight_conversion(network, tensors))


def ties(network: Network) -> dict[str, str]:
    """For each parameter that the config ties to another, such as the head, that other."""
    return dict(network.all_tied_weights_keys)


def ignored_patterns(kind: Any) -> list[str]:
    return list(kind._keys_to_ignore_on_load_unexpected or ())


def without_ignorable(network: Network, unexpected: Iterable[str]) -> set[str]:
    """Drop the old buffers that transformers itself ignores."""
    report = SimpleNamespace(missing_keys=set(), unexpected_keys=set(unexpected))
    network._adjust_missing_and_unexpected_keys(report)
    return set(report.unexpected_keys)


def load_tensors(
    network: Network, tensors: dict[str, torch.Tensor], dtype: torch.dtype, *, tie: bool
) -> tuple[set[str], set[str]]:
    """Put tensors, named as on disk, in place. Returns the names left unfilled and those that did not fit."""
    config = LoadStateDictConfig(
        dtype=dtype,
        dtype_plan=network._get_dtype_plan(dtype),
        weight_mapping=get_model_conversion_mapping(network),
    )
    with quiet():
        report = loading.convert_and_load_state_dict_in_model(network, tensors, config)[0]
        if tie:
            network.tie_weights(missing_keys=report.missing_keys, recompute_mapping=False)
    misfits = {name for name, *_ in report.mismatched_keys} | set(report.conversion_errors)
    return set(report.missing_keys), misfits


def left_uninitialised(parameter: nn.Parameter) -> nn.Parameter:
    """Drawing values on the meta device gives none, and takes most of the time to build a model."""
    vars(parameter)["_is_hf_initialized"] = True
    return parameter


def initialise(network: Network, modules: Iterable[nn.Module]) -> None:
    """Give these modules the architecture's own initial values. Without the flag cleared, nothing happens."""
    for module in modules:
        vars(module).pop("_is_hf_initialized", None)
    network.initialize_weights()
