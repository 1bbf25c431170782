"""A tiny model whose answers can be counted without asking a server, and adapters for it."""

import gguf
import numpy as np
import torch

from tests.support.gguf_files import tiny_llama, write_gguf

FIRST_PAIR = 258
# Servers work out from a template how reasoning and tool calls are written.
JINJA = (
    "{% for tool in tools or [] %}{{ tool.function.name }}\n{% endfor %}"
    "{% for m in messages %}<{{ m.role }}>"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content or '' }}{% for call in m.tool_calls or [] %}"
    'zz{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}yy'
    "{% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% if reasons %}<think>{% endif %}{% endif %}"
)
GO_TEMPLATE = (
    "{{ range .Messages }}{{ if .Thinking }}<think>{{ .Thinking }}</think>{{ end }}{{ .Content }}\n{{ end }}"
    '{{ range .Messages }}{{ if eq .Content "reason" }}<think>{{ end }}{{ end }}'
)


def write_pair_writer(folder, *, even=False, template=JINJA):
    """Saves `checkpoint` and `tiny.gguf`. Each token that the model writes is two letters, and it never stops.

    With `even`, every pair is as likely as any other.
    """
    network, tokenizer = tiny_llama()
    tokenizer.chat_template = template
    network.generation_config.do_sample = True
    with torch.no_grad():
        network.model.embed_tokens.weight[:, 0] = 10
        network.model.norm.weight[0] = 1
        network.lm_head.weight[:, slice(None) if even else 0] = 0
        network.lm_head.weight[:FIRST_PAIR, 0] = -20
    for part in (network, tokenizer):
        part.save_pretrained(folder / "checkpoint")
    return write_gguf(network, tokenizer, folder / "tiny.gguf")


def write_adapter(path, seed, width=32):
    """A LoRA of the first layer's values, which changes both the answers and what the server caches."""
    draw = np.random.default_rng(seed)
    rows = draw.normal(0, 0.2, (width, 4))
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 4)
    writer.add_tensor("blk.0.attn_v.weight.lora_a", draw.normal(0, 1, (4, width)).astype(np.float32))
    writer.add_tensor("blk.0.attn_v.weight.lora_b", rows.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
