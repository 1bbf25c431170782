"""The audit's routes and fields for vLLM and SGLang, against the request models in their wheels. Nothing there is run.

First: pip download --no-deps --only-binary :all: vllm sglang --dest FOLDER
"""

import argparse
import ast
import re
import zipfile
from dataclasses import replace
from pathlib import Path

from holdback.auditing.server.surface_probes import spelled_fields
from holdback.dialects.openai import CHAT, COMPLETIONS
from holdback.dialects.sglang import Sglang
from holdback.dialects.transport import parse_address
from holdback.dialects.vllm import Vllm

ADDRESS = parse_address("http://127.0.0.1", authorized=False)
MODELS = {
    Vllm: ("CompletionRequest", "ChatCompletionRequest", "GenerativeScoringRequest"),
    Sglang: ("CompletionRequest", "ChatCompletionRequest", "GenerateReqInput", "SamplingParams", "ScoringRequest"),
}


def compare(dialect, wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = (
            name for name in archive.namelist() if re.search(r"(entrypoints/|io_struct|sampling_params).*py$", name)
        )
        sources = [archive.read(name).decode() for name in names if "multimodal_gen" not in name]
    classes = (node for source in sources if "class " in source for node in ast.parse(source).body)
    models = (node for node in classes if isinstance(node, ast.ClassDef) and node.name in MODELS[type(dialect)])
    known = {line.target.id for model in models for line in model.body if isinstance(line, ast.AnnAssign)}
    routes = dialect.routes(ADDRESS)
    spellings = [replace(each, probes=each.probes + dialect.extras) for each in (COMPLETIONS, CHAT)]
    spellings += [each for route in routes for each in route.spellings]
    sent = {name for each in spellings for name in spelled_fields(each)}
    sent |= {name for route in dialect.side_routes if route.channel == "scores" for name in route.body}
    paths = {route.path for route in (*routes, *dialect.side_routes)}
    print(f"{wheel.name}: {len(paths)} routes and {len(sent)} fields")
    print("  routes that it lacks:", sorted(path for path in paths if not any(f'"{path}"' in s for s in sources)))
    print("  fields that it lacks:", sorted(sent - known))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    for dialect in (Vllm(), Sglang()):
        compare(dialect, next(folder.glob(f"{dialect.name.lower()}-*.whl")))
