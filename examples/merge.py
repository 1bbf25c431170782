"""Merges the example's adapter into its base, for a server that loads only whole models.

python examples/merge.py FOLDER
"""

import argparse
from pathlib import Path

from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

# The adapter was trained on a question followed by its answer, with no other markup.
CHAT_TEMPLATE = "{{ messages | map(attribute='content') | join(' ') }}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path, help="a new folder for the merged model")
    out = parser.parse_args().out
    if out.exists():
        parser.error(f"{out} exists already. Name a new folder.")

    tuned = AutoPeftModelForCausalLM.from_pretrained(Path(__file__).with_name("adapter"))
    base = tuned.active_peft_config.base_model_name_or_path
    tuned.merge_and_unload().save_pretrained(out)
    AutoTokenizer.from_pretrained(base, chat_template=CHAT_TEMPLATE).save_pretrained(out)


if __name__ == "__main__":
    main()
