"""The model card of a public bundle. It has no checksum, so that the owner can add to it."""

import re
from pathlib import Path

from holdback.deployment.bundles.manifest import Manifest
from holdback.results.layers import name_layers
from holdback.run.files import write_text

CARD_FILE = "README.md"

_CARD = """\
---
library_name: holdback
pipeline_tag: text-generation
---

# `{name}`: the {tuned}public layers

This folder holds a `{family}` model of {depth} layers without its {private}, which its owner runs for you on a
server. Ask the owner for the server's address and an API key. `from_pretrained` cannot load this folder; holdback can.

```python
import holdback
from transformers import AutoTokenizer

model = holdback.load("THIS_FOLDER", "https://SERVER", api_key="KEY")
tokenizer = AutoTokenizer.from_pretrained("THIS_FOLDER")
output = model.generate(**tokenizer("Once upon a time", return_tensors="pt"), max_new_tokens=40)
print(tokenizer.decode(output[0]))
```

`model` is an ordinary transformers model. To fine-tune it on your own examples:

```sh
HOLDBACK_API_KEY=KEY holdback tune THIS_FOLDER --url https://SERVER --data examples.jsonl --lora 16
```

**The server sees every token that the model reads or writes, training data included**, and counts each against your
key's quota. Your tuned weights stay with you.
"""


def write_card(folder: Path, manifest: Manifest) -> None:
    name, family = (re.sub(r"[^\w./@ -]", "_", text) for text in (manifest.model.name, manifest.model.family))
    private, tuned = name_layers(manifest.private_layers), "tuned " if manifest.tuned else ""
    card = _CARD.format(name=name, family=family, depth=manifest.model.depth, private=private, tuned=tuned)
    write_text(folder / CARD_FILE, card)
