"""Merges a LoRA into its base, for a server that loads only whole models.

python examples/merge.py FOLDER [--adapter FOLDER]
"""

import argparse
from pathlib import Path

from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

# The example was trained on a question followed by its answer, with no other markup.
CHAT_TEMPLATE = "{{ messages | map(attribute='content') | join(' ') }}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path, help="a new folder for the merged model")
    parser.add_argument("--adapter", type=Path, help="a LoRA of your own, in place of the example")
    arguments = parser.parse_args()
    out, own = arguments.out, arguments.adapter
    if out.exists():
        parser.error(f"{out} exists already. Name a new folder.")

    tuned = AutoPeftModelForCausalLM.from_pretrained(own or Path(__file__).with_name("adapter"))
    base = tuned.active_peft_config.base_model_name_or_path
    tuned.merge_and_unload().save_pretrained(out)
    if own is None:
        tokenizer = AutoTokenizer.from_pretrained(base, chat_template=CHAT_TEMPLATE)
    else:
        tokenizer = AutoTokenizer.from_pretrained(own if (own / "tokenizer_config.json").exists() else base)
    tokenizer.save_pretrained(out)


if __name__ == "__main__":
    main()
