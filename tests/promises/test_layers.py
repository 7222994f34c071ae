import ast
import shutil
from pathlib import Path

from processes import run_python, start_python

import fastbatch as fb

PACKAGE = Path(fb.__file__).parent
ROOMS = ["_core", "table planning", "store mixing", "samplers collators streams", "models training", "adapters", "cli"]
LAYERS = {room: layer for layer, rooms in enumerate(ROOMS) for room in rooms.split()}


def test_imports_point_only_to_lower_layers():
    for path in PACKAGE.glob("*/**/*.py"):
        own = path.relative_to(PACKAGE).parts[0]
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            for module in [node.module] if isinstance(node, ast.ImportFrom) else modules:
                top, _, rest = module.partition(".")
                layer = rest.partition(".")[0]
                assert top != "transformers" or own in ("models", "adapters", "cli"), path
                assert top != "fastbatch" or layer == own or LAYERS[layer] < LAYERS[own], (path, module)


def test_planning_and_tables_load_neither_torch_nor_transformers():
    script = """
import sys, fastbatch as fb
lengths = fb.lengths_of(fb.Mixture({"a": fb.Table({"input_ids": [[1], [2, 3]]})}, 4))
fb.pack(lengths, 4), fb.report(lengths), fb.precompute, fb.load
print(sorted({"torch", "transformers", "datasets"} & set(sys.modules)))
"""
    assert run_python("-c", script).strip() == "[]"


def test_a_clone_without_the_compiled_core_says_what_to_do(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "fastbatch", ignore=shutil.ignore_patterns("buffers.*"))
    process = start_python("-S", "-c", "import fastbatch._core", cwd=tmp_path)
    assert "run Python from another folder" in process.communicate(timeout=60)[1]
