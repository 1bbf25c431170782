"""A model's config and tokenizer, or the reason why holdback cannot work with them."""

from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from holdback.core.errors import InputError, first_line
from holdback.model import internals
from holdback.model.internals import quiet
from holdback.model.source import NeedsOwnCodeError, Source

CAUSAL_FIX = "Give a decoder-only (causal) language model."
QUANTISATION_KEYS = ("quantization_config", "quantization")
_CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
_MULTIMODAL = modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES


def read_config(source: Source, *, trust_remote_code: bool) -> Any:
    """Without any quantisation settings: only the tensors can show whether those are true."""
    raw = source.config_json()
    kind = raw.get("model_type")
    own_code = "AutoModelForCausalLM" in (raw.get("auto_map") or {})
    if not (own_code and trust_remote_code) and not (isinstance(kind, str) and kind in transformers.CONFIG_MAPPING):
        if own_code:
            raise NeedsOwnCodeError(
                f"{source.name} needs to run its own Python code",
                "Read that code, then pass --trust-remote-code.",
            )
        raise InputError(
            f"transformers {transformers.__version__} does not know the model type {kind!r} of {source.name}",
            "Check model_type in config.json.",
        )
    try:
        with quiet():
            config = transformers.AutoConfig.from_pretrained(source.folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # Each family validates its own fields, with its own error types.
        raise InputError(
            f"config.json of {source.name} is not valid ({first_line(error)})", "Restore the original config."
        ) from error
    if getattr(config, "is_encoder_decoder", False):
        raise InputError(f"{source.name} is an encoder-decoder model ({kind})", CAUSAL_FIX)
    if kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False):
        raise InputError(f"{source.name} is an encoder ({kind})", CAUSAL_FIX)
    if kind not in _CAUSAL and kind not in _MULTIMODAL and not (own_code and trust_remote_code):
        raise InputError(f"{source.name} ({kind}) is not a causal language model", CAUSAL_FIX)
    for part in (config, config.get_text_config()):
        for key in QUANTISATION_KEYS:
            vars(part).pop(key, None)
    return config


def model_class(config: Any) -> Any:
    """A multimodal model is built whole, unless its family has a text model that can read its files."""
    kind = config.model_type
    if kind not in _MULTIMODAL or "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {}):
        return transformers.AutoModelForCausalLM
    if kind in _CAUSAL:
        passed_over = internals.ignored_patterns(getattr(transformers, _CAUSAL[kind]))
        if _MULTIMODAL[kind] not in (config.architectures or ()) or any(map(is_idle_tower, passed_over)):
            return transformers.AutoModelForCausalLM
    return transformers.AutoModelForMultimodalLM


def is_idle_tower(name: str) -> bool:
    """Of the tensors that a text model passes over, those that a copy of the model must keep."""
    return ".visual." in name


def read_tokenizer(source: Source, *, trust_remote_code: bool) -> Any:
    fix = "Save the tokenizer into the model's folder, or name one with --tokenizer."
    try:
        with quiet():
            tokenizer = transformers.AutoTokenizer.from_pretrained(source.folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # The tokenizers library raises a bare Exception for a damaged file.
        raise InputError(f"{source.name} has no readable tokenizer ({first_line(error, 80)})", fix) from error
    # Given a config and no vocabulary, transformers builds a tokenizer of special tokens alone.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1:
        raise InputError(f"{source.name} has no tokenizer", fix)
    # A copy of the model takes the tokenizer's files from here.
    tokenizer.name_or_path = str(source.folder.absolute())
    return tokenizer


def quantised(name: str) -> InputError:
    return InputError(
        f"{name} is quantised, so its layers cannot be read as plain weights",
        "Give the float32, bfloat16 or float16 model that it was made from.",
    )
