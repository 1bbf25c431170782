"""Llama and GPT-NeoX checkpoints as GGUF files, since llama.cpp's packages come without its converter."""

import itertools
import json
import string
import subprocess
from types import SimpleNamespace

import gguf
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

CHAT_TEMPLATE = "{% for message in messages %}{{ message['content'] }}\n{% endfor %}"


def letter_pair_tokenizer():
    """934 tokens: two special ones, the bytes, and every pair of small letters."""
    pairs = list(itertools.product(string.ascii_lowercase, repeat=2))
    tokens = ["<pad>", "<end>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, pairs)]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, pairs))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<end>", chat_template=CHAT_TEMPLATE
    )


def tiny_llama(width=32, seed=0):
    """A random model with logits about as spread as a trained one's, and its tokenizer."""
    tokenizer = letter_pair_tokenizer()
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=2,
        num_attention_heads=1,
        num_key_value_heads=1,
        max_position_embeddings=256,
        bos_token_id=1,
        eos_token_id=1,
    )
    torch.manual_seed(seed)
    network = transformers.LlamaForCausalLM(config).eval()
    with torch.no_grad():
        for parameter in network.parameters():
            parameter += 0.3 * torch.randn_like(parameter)
    return network, tokenizer


def saved_both_ways(folder, width):
    """A tiny model as a checkpoint and as a GGUF file, with its last layer times the norm's gain."""
    network, tokenizer = tiny_llama(width)
    network.generation_config.do_sample = True
    for part in (network, tokenizer):
        part.save_pretrained(folder / "checkpoint")
    return SimpleNamespace(
        checkpoint=folder / "checkpoint",
        file=write_gguf(network, tokenizer, folder / "tiny.gguf"),
        layer=(network.lm_head.weight * network.model.norm.weight).detach().double().numpy(),
    )


def write_gguf(network, tokenizer, path):
    config = network.config
    is_neox = config.model_type == "gpt_neox"
    writer = gguf.GGUFWriter(path, "gptneox" if is_neox else "llama")
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    if is_neox:
        rotated = config.rope_parameters["partial_rotary_factor"] * config.hidden_size / config.num_attention_heads
        writer.add_rope_dimension_count(int(rotated))
        writer.add_parallel_residual(config.use_parallel_residual)
        writer.add_layer_norm_eps(config.layer_norm_eps)
    else:
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    _add_tokenizer(writer, tokenizer, config.vocab_size, "olmo" if is_neox else "smollm")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH["GPTNEOX" if is_neox else "LLAMA"], config.num_hidden_layers)
    heads = {"q_proj": config.num_attention_heads, "k_proj": getattr(config, "num_key_value_heads", None)}
    for name, parameter in network.named_parameters():
        values = parameter.detach().float()
        if count := heads.get(name.split(".")[-2]):
            # llama.cpp rotates neighbouring pairs, and transformers the two halves of a head.
            values = values.reshape(count, 2, -1, values.shape[1]).transpose(1, 2).reshape(values.shape)
        if "query_key_value" in name:
            values = values.reshape(config.num_attention_heads, 3, -1).transpose(0, 1).reshape(values.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _add_tokenizer(writer, tokenizer, size, splitting):
    special = tokenizer.added_tokens_decoder
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitting)
    tokens = tokenizer.convert_ids_to_tokens(range(size))
    writer.add_token_list([token or f"[PAD{index}]" for index, token in enumerate(tokens)])
    writer.add_token_types(
        [gguf.TokenType.CONTROL if index in special else gguf.TokenType.NORMAL for index in range(size)]
    )
    writer.add_token_merges([" ".join(pair) for pair in merges] or ["Ā ā"])
    writer.add_bos_token_id(tokenizer.eos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template or CHAT_TEMPLATE)


def quantise(path, kind):
    target = path.with_name(f"{path.stem}-{kind}.gguf")
    subprocess.run(["llama-quantize", path, target, kind, "1"], check=True, capture_output=True, timeout=300)
    return target
