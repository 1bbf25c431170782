"""Tiny checkpoints of the core families, saved and reloaded like real ones."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCABULARY = 260
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "bos_token_id": 1,
    "eos_token_id": 1,
    "pad_token_id": 0,
}
LLAMA_LIKE = {"intermediate_size": 64, "num_key_value_heads": 2, "max_position_embeddings": 256}
SLIDING = {**LLAMA_LIKE, "head_dim": 8, "sliding_window": 6}
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"] * 2}
EXPERTS = {"num_experts_per_tok": 2}
GEMMA4 = {
    **SLIDING,
    **ALTERNATING,
    "global_head_dim": 16,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": VOCABULARY,
}
OPT = {"ffn_dim": 64, "max_position_embeddings": 256}

# name: (model type, config fields)
FAMILIES = {
    "llama": ("llama", LLAMA_LIKE),
    "mistral": ("mistral", SLIDING),
    "qwen2": ("qwen2", LLAMA_LIKE),
    "qwen3": ("qwen3", {**LLAMA_LIKE, "head_dim": 8}),
    "gemma2": ("gemma2", {**SLIDING, "final_logit_softcapping": 2.0}),
    "gemma3_text": ("gemma3_text", {**SLIDING, **ALTERNATING}),
    "gemma4_text": ("gemma4_text", GEMMA4),
    "phi": ("phi", LLAMA_LIKE),
    "phi3": ("phi3", LLAMA_LIKE),
    "falcon": ("falcon", {}),
    "gpt2": ("gpt2", {"n_positions": 256}),
    "gpt_neox": ("gpt_neox", {"intermediate_size": 64}),
    "opt": ("opt", {**OPT, "word_embed_proj_dim": 32}),
    "opt_350m": ("opt", {**OPT, "word_embed_proj_dim": 16, "do_layer_norm_before": False}),
    "bloom": ("bloom", {}),
    "mixtral": ("mixtral", {**LLAMA_LIKE, **EXPERTS, "num_local_experts": 4}),
    "qwen3_moe": ("qwen3_moe", {**LLAMA_LIKE, **EXPERTS, "num_experts": 4, "moe_intermediate_size": 32}),
    "gpt_oss": ("gpt_oss", {**SLIDING, **EXPERTS, "num_local_experts": 4, "max_position_embeddings": 131072}),
    "olmo2": ("olmo2", LLAMA_LIKE),
    "cohere": ("cohere", LLAMA_LIKE),
    "granite": ("granite", {**LLAMA_LIKE, "logits_scaling": 3.0, "embedding_multiplier": 2.0}),
    "mamba": ("mamba", {"state_size": 4}),
    "jamba": (
        "jamba",
        {
            **LLAMA_LIKE,
            **EXPERTS,
            "num_experts": 4,
            "attn_layer_period": 2,
            "attn_layer_offset": 1,
            "mamba_d_state": 4,
            "use_mamba_kernels": False,
        },
    ),
    "lfm2": ("lfm2", {**LLAMA_LIKE, "layer_types": ["conv", "full_attention"] * 2, "block_multiple_of": 8}),
    "qwen3_next": (
        "qwen3_next",
        {
            **LLAMA_LIKE,
            **EXPERTS,
            "head_dim": 8,
            "num_experts": 4,
            "moe_intermediate_size": 32,
            "shared_expert_intermediate_size": 32,
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 8,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
        },
    ),
}
VARIANTS = {
    "gemma4_shared_keys": ("gemma4_text", {**GEMMA4, "num_kv_shared_layers": 2}),
    "falcon_alibi": ("falcon", {"alibi": True}),
    "apertus": ("apertus", {**LLAMA_LIKE, "max_position_embeddings": 65536}),
    "openai_gpt": ("openai-gpt", {}),
    "nemotron_h": (
        "nemotron_h",
        {
            **LLAMA_LIKE,
            "head_dim": 8,
            "layers_block_type": ["mamba", "attention", "mlp", "mamba"],
            "mamba_num_heads": 4,
            "mamba_head_dim": 16,
            "n_groups": 1,
            "ssm_state_size": 4,
            "chunk_size": 16,
        },
    ),
}
EVERY = {**FAMILIES, **VARIANTS}


def config_of(name, **changes):
    kind, fields = EVERY[name]
    return transformers.AutoConfig.for_model(kind, **{**COMMON, **fields, **changes})


def byte_tokenizer():
    vocabulary = ["<pad>", "<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<end>")


def perturbed(config, seed=0):
    """Every parameter is moved from its initial value, so that a tensor left untouched shows."""
    torch.manual_seed(seed)
    network = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for parameter in network.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return network


def save(network, folder, **options):
    network.save_pretrained(folder, **options)
    byte_tokenizer().save_pretrained(folder)
    return folder


def save_lora(base, folder, *, added_tokens=0, **fields):
    """A LoRA of the checkpoint in `base`, with every trainable tensor moved. Returns PEFT's model."""
    import peft

    torch.manual_seed(0)
    network = transformers.AutoModelForCausalLM.from_pretrained(str(base), dtype=torch.float32)
    if added_tokens:
        network.resize_token_embeddings(network.config.vocab_size + added_tokens, mean_resizing=False)
    tuned = peft.get_peft_model(network, peft.LoraConfig(**{"r": 4, "lora_alpha": 6, **fields})).eval()
    with torch.no_grad():
        for parameter in tuned.parameters():
            if parameter.requires_grad:
                parameter += 0.1 * torch.randn_like(parameter)
    tuned.save_pretrained(folder)
    return tuned


def random_rows(count, seed=0, longest=24):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(2, longest + 1, (count,), generator=generator)
    return [tuple(torch.randint(2, 258, (int(n),), generator=generator).tolist()) for n in lengths]
