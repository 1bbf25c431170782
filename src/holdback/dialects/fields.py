"""The request fields of inference servers, by what they can give away. The audit, the guard and `serve` all read it."""

import re
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

Effect = Literal["safe", "steers", "reveals", "unvetted"]
"""`steers` chooses which tokens compete, and `reveals` asks for values. `unvetted` changes the answer or the server's
work in a way that is not known to be safe."""

_EMPTY = object()


class Rule(NamedTuple):
    wanted: str
    fits: Callable[[Any], bool]


class Field(NamedTuple):
    effect: Effect
    rule: Rule | None = None
    """The values that a guarded server takes. Without a rule, it takes none."""
    neutral: Any = _EMPTY
    """The value that does nothing, if that is not zero, false or empty."""

    def is_neutral(self, value: Any) -> bool:
        return not value if self.neutral is _EMPTY else bool(value == self.neutral)


def _number(low: float, high: float) -> Rule:
    return Rule(f"a number from {low} to {high}", lambda value: type(value) in (int, float) and low <= value <= high)


def _integer(low: int, high: int = 2**63 - 1) -> Rule:
    return Rule(f"a whole number from {low:,} to {high:,}", lambda value: type(value) is int and low <= value <= high)


def _of_type(wanted: str, *types: type) -> Rule:
    return Rule(wanted, lambda value: type(value) in types)


def _is_list(value: Any, *types: type, longest: int = 2**31) -> bool:
    return type(value) is list and len(value) <= longest and all(type(item) in types for item in value)


def _is_prompt(value: Any) -> bool:
    if type(value) is not list:
        return type(value) is str
    # One prompt of ids and text, or a list of prompts. Servers differ on how many prompts a mix of the two is.
    return _is_list(value, str, int) or all(type(item) is str or _is_list(item, str, int) for item in value)


def _is_flat(value: Any) -> bool:
    return type(value) is dict and _is_list(list(value.values()), str, int, float, bool, type(None), longest=64)


def _is_template_switches(value: Any) -> bool:
    """Servers merge these into the arguments of `apply_chat_template`, where some names run a template of their own.

    Others, such as Llama's `custom_tools`, take the tools out of the prompt while their schemas are still enforced.
    """
    return _is_flat(value) and not any(re.match("chat_template|tokenize|.*tools|return_", name) for name in value)


def _each(names: str, field: Field) -> dict[str, Field]:
    return dict.fromkeys(names.split(), field)


TEXT, SWITCH = _of_type("a string", str), _of_type("true or false", bool)
COUNT = _integer(0)
_OBJECT, _TEXT_OR_OBJECT = _of_type("an object", dict), _of_type("a string or an object", str, dict)
_OBJECTS = Rule("a list of objects", lambda value: _is_list(value, dict))
_TEXTS = Rule("a list of up to 256 strings", lambda value: _is_list(value, str, longest=256))
_IDS = Rule("a list of token ids", lambda value: _is_list(value, int) and min(value, default=0) >= 0)
_STOPS = Rule("a string or a list of up to 256 strings", lambda value: type(value) is str or _TEXTS.fits(value))

REASONING_BUDGETS = "reasoning_budget reasoning_budget_tokens thinking_budget_tokens thinking_token_budget"
"""Each server's name for the most tokens of reasoning."""

FIELDS: dict[str, Field] = {
    **_each(
        "model user safety_identifier service_tier reasoning_effort reasoning_format verbosity prompt_cache_key "
        "prompt_cache_retention cache_salt lora_path suffix instructions previous_response_id truncation "
        "encoding_format truncation_side extra_key",
        Field("safe", TEXT),
    ),
    **_each(
        "stream store parallel_tool_calls cache_prompt add_generation_prompt continue_final_message "
        "add_special_tokens skip_special_tokens spaces_between_special_tokens include_stop_str_in_output no_stop_trim "
        "include_reasoning separate_reasoning stream_reasoning raw truncate shift "
        "use_mmap use_mlock numa low_vram f16_kv",
        Field("safe", SWITCH),
    ),
    **_each("max_tokens max_completion_tokens max_output_tokens top_k", Field("safe", _integer(-1))),
    **_each(REASONING_BUDGETS, Field("safe", _integer(-1, 2**31 - 1))),
    **_each("num_predict truncate_prompt_tokens max_tool_calls dimensions", Field("safe", _integer(-2))),
    **_each("num_ctx num_keep num_batch num_gpu main_gpu num_thread repeat_last_n", Field("safe", _integer(-1, 2**20))),
    **_each("stream_options reasoning thinking text output_config", Field("safe", _OBJECT)),
    **_each("top_p min_p", Field("safe", _number(0, 1))),
    **_each("stop stop_sequences", Field("safe", _STOPS)),
    **_each("include images modalities", Field("safe", _TEXTS)),
    **_each("input system", Field("safe", _of_type("a string or a list", str, list))),
    "temperature": Field("safe", _number(0, 2)),
    "seed": Field("safe", _integer(-(2**63))),
    "n": Field("safe", _integer(1, 128), 1),
    "prompt": Field("safe", Rule("text or token ids, or a list of either", _is_prompt)),
    "messages": Field("safe", _OBJECTS),
    "context": Field("safe", _IDS),
    "metadata": Field("safe", Rule("an object of up to 64 plain values", _is_flat)),
    "chat_template_kwargs": Field("safe", Rule("plain values that the template reads", _is_template_switches)),
    "keep_alive": Field("safe", _of_type("a duration", str, int, float)),
    "think": Field("safe", _of_type("true, false or a level", str, bool)),
    # Passed with care: never beside log-probabilities, and some only under an option.
    **_each("frequency_penalty presence_penalty", Field("steers", _number(-2, 2))),
    **_each("repetition_penalty repeat_penalty", Field("steers", _number(0.5, 2), 1)),
    **_each("echo ignore_eos", Field("steers", SWITCH)),
    "min_tokens": Field("steers", COUNT),
    "stop_token_ids": Field("steers", _IDS),
    "logit_bias": Field("steers", _of_type("a map of token ids to numbers", dict, list)),
    "tools": Field("steers", _OBJECTS),
    "tool_choice": Field("safe", _TEXT_OR_OBJECT),
    "response_format": Field("steers", _OBJECT, {"type": "text"}),
    "format": Field("steers", _TEXT_OR_OBJECT),
    "logprobs": Field("reveals", _of_type("true, false or a whole number", bool, int)),
    "top_logprobs": Field("reveals", COUNT),
    # Never passed.
    **_each(
        "n_probs post_sampling_probs logprob_token_ids token_ids_logprob prompt_logprobs return_logprob "
        "top_logprobs_num logprob_start_len top_n_tokens decoder_input_details return_hidden_states "
        "return_sampling_mask",
        Field("reveals"),
    ),
    **_each(
        "grammar json_schema regex ebnf allowed_token_ids bad_words guided_choice guided_grammar guided_json "
        "guided_regex structured_outputs structural_tag logits_processors custom_logit_processor prompt_embeds "
        "input_embeds",
        Field("steers"),
    ),
    # Passed only if the owner names them.
    **_each("best_of typical_p tfs_z length_penalty dynatemp_exponent", Field("unvetted", neutral=1)),
    **_each("top_n_sigma id_slot n_predict", Field("unvetted", neutral=-1)),
    **_each("samplers watermarking", Field("unvetted", neutral=None)),
    **_each(
        "use_beam_search mirostat dynatemp_range xtc_probability dry_multiplier top_a epsilon_cutoff eta_cutoff "
        "min_keep n_keep n_discard n_indent n_cmpl t_max_predict_ms lora chat_template template documents input_ids "
        "functions function_call prediction audio web_search_options output_format background conversation container "
        "mcp_servers priority stop_regex session_params mm_processor_kwargs media_io_kwargs kv_transfer_params "
        "vllm_xargs custom_params repetition_detection "
        "adaptive_target guided_whitespace_pattern guided_decoding_backend adapter_id "
        "watermark task previous_input_messages images_config video_config min_dynamic_patch max_dynamic_patch "
        "use_audio_in_video doc_split_options "
        "generation_config sampling_seed sampling_params parameters extra_body",
        Field("unvetted"),
    ),
}

REVEALING = frozenset(name for name, field in FIELDS.items() if field.effect == "reveals" and not field.rule)
CONSTRAINING = frozenset(name for name, field in FIELDS.items() if field.effect == "steers" and not field.rule)
DANGEROUS = REVEALING | CONSTRAINING
"""The guard refuses each whatever its options, and the audit probes each."""
SEARCHABLE = frozenset(
    {"temperature", "top_p", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty", "repeat_penalty"}
)
"""Real numbers. The point at which one changes the answer is a logit, to as many digits as the server takes."""
NESTING = frozenset({"options", "parameters", "sampling_params", "generation_config", "extra_body"})
"""Objects from which some server reads any of the other fields."""
