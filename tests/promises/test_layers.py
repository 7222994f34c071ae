"""The rooms of docs/architecture.md: what each may import, and what it must leave alone."""

import ast
import re
import shutil
from pathlib import Path

import pytest
from processes import run_python, start_python

import fastbatch as fb

PACKAGE = Path(fb.__file__).parent
SOURCES = {path.relative_to(PACKAGE): path.read_text("utf-8") for path in sorted(PACKAGE.rglob("*.py"))}
ROOMS = ["_core", "common", "table planning", "store mixing reporting", "samplers collators streams", "models training"]
ROOMS += ["adapters", "comparing", "cli"]
LAYERS = {room: layer for layer, rooms in enumerate(ROOMS) for room in rooms.split()}
IN_MODELS = ["known", "patching", "layout", "attention", "running", "checking", "forward", "unpad packing", "restore"]
MODEL_LAYERS = {part: layer for layer, parts in enumerate([*IN_MODELS, "__init__"]) for part in parts.split()}
TRAINERS = dict.fromkeys(["accelerate", "trl", "lightning", "sentence_transformers"], ("adapters", "comparing"))
ONLY_IN = TRAINERS | {
    "transformers": ("models", "adapters", "comparing", "cli"),
    "torch": set(LAYERS) - {"table", "planning"},
}


def imported(source):
    """The dotted name of all that is imported, also inside functions."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            assert not getattr(node, "level", 0)
            yield from (".".join(filter(None, [getattr(node, "module", ""), alias.name])) for alias in node.names)


def foreign_underscore_names(source):
    """Those that it imports, and the attributes that it uses without defining them. `_replace` is public."""
    used = {part for name in imported(source) for part in name.removeprefix("fastbatch._core").split(".")}
    own = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            own.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            own.add(node.id)
        elif isinstance(node, ast.Attribute):
            is_defined = isinstance(node.ctx, ast.Store) and getattr(node.value, "id", None) == "self"
            (own if is_defined else used).add(node.attr)
        elif isinstance(node, ast.Call):
            used |= {keyword.arg for keyword in node.keywords if keyword.arg}
            if getattr(node.func, "id", None) in ("getattr", "setattr", "hasattr"):
                used |= {getattr(name, "value", "") for name in node.args[1:2]}
    return {name for name in used - own - {"_replace"} if re.match("_[^_]", str(name))}


def test_imports_point_only_to_lower_layers():
    in_rooms = {path: source for path, source in SOURCES.items() if len(path.parts) > 1}
    assert {path.parts[0] for path in in_rooms} == set(LAYERS)
    for path, source in in_rooms.items():
        own = path.parts[0]
        for name in imported(source):
            top, room, *_ = *name.split("."), ""
            assert own in ONLY_IN.get(top, LAYERS), (path, name)
            assert top != "fastbatch" or room == own or LAYERS[room] < LAYERS[own], (path, name)


def test_imports_within_models_point_only_to_lower_folders():
    in_models = {path: source for path, source in SOURCES.items() if path.parts[0] == "models"}
    assert {Path(path.parts[1]).stem for path in in_models} == set(MODEL_LAYERS)
    for path, source in in_models.items():
        own = Path(path.parts[1]).stem
        for part in (name.split(".")[2] for name in imported(source) if name.startswith("fastbatch.models.")):
            assert part == own or MODEL_LAYERS[part] < MODEL_LAYERS[own], (path, part)


def test_only_the_package_of_models_imports_what_opens_stored_ones():
    names = ((path, name) for path, source in SOURCES.items() for name in imported(source))
    assert {path for path, name in names if name.startswith("fastbatch.models.restore")} == {Path("models/__init__.py")}


def test_only_upstream_files_use_underscore_names_that_are_not_their_own():
    found = {path: foreign_underscore_names(source) for path, source in SOURCES.items()}
    assert {path: names for path, names in found.items() if names and path.name != "upstream.py"} == {}
    ours = set(re.findall(r"(?:self\.|def |class )(_[a-zA-Z]\w*)", "".join(SOURCES.values())))
    # `datasets` and our streams both happen to have an `_epoch`.
    assert set().union(*found.values()) & ours <= {"_epoch"}


@pytest.mark.parametrize(
    "use", ["from a import _b", "import a._b", "a._b()", "a._b = 1", "getattr(a, '_b')", "f(_b=1)"]
)
def test_each_use_of_an_underscore_name_is_seen(use):
    assert foreign_underscore_names(use) == {"_b"}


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
