"""A tiny model that always calls its tool, and chat templates that show more or less of a tool's schema."""

import torch

from tests.support.gguf_files import tiny_llama, write_gguf

_TEMPLATE = """\
{%- for tool in tools or [] %}{{ tool.function.name }}: {{ tool.function.description }} SCHEMA
{% endfor %}
{%- for message in messages %}{{ message.role }}: {{ message.content or '' }}
{%- for call in message.tool_calls or [] -%}
<call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}</call>
{%- endfor %}
{% endfor %}
{%- if add_generation_prompt %}assistant: {% endif %}"""
WITHOUT_DEFS = _TEMPLATE.replace("SCHEMA", "{{ tool.function.parameters.properties | tojson }}")
WHOLE_SCHEMA = _TEMPLATE.replace("SCHEMA", "{{ tool.function.parameters | tojson }}")


def tool_caller(template, *, calls=True):
    """A network and its tokenizer. Its likeliest token begins a call, or else is an ordinary one."""
    network, tokenizer = tiny_llama()
    tokenizer.chat_template = template
    tokenizer.add_tokens(["<call>"])
    network.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    with torch.no_grad():
        # One coordinate of the hidden state is always large, and only the favourite token reads it.
        network.model.embed_tokens.weight[:, 0] = 30
        network.model.norm.weight[0] = 1
        network.lm_head.weight[:, 0] = 0
        network.lm_head.weight[tokenizer.convert_tokens_to_ids("<call>" if calls else "ab"), 0] = 10
    return network, tokenizer


def write_tool_caller(path, template, *, calls=True):
    return write_gguf(*tool_caller(template, calls=calls), path)
