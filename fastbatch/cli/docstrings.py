"""Real, labelled text that every Python has: which package does a docstring come from?"""

import ast
import sysconfig
from pathlib import Path

_PACKAGES = ("asyncio", "email", "http", "importlib", "logging", "multiprocessing", "unittest", "urllib", "xml")
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def standard_library_docstrings() -> tuple[list[str], list[str]]:
    """Distinct docstrings and their packages."""
    packages: dict[str, str] = {}
    for package in _PACKAGES:
        for path in sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py")):
            if path.parent.name.startswith("test"):
                continue
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, _DOCUMENTED) and (text := ast.get_docstring(node)):
                    packages.setdefault(text, package)
    return list(packages), list(packages.values())
