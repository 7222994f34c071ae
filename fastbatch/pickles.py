"""A pickle names its classes by their modules. This finds the modules of earlier releases where they are now."""

import sys
from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType

_MOVED = {
    "_core.native": "_core.packs",
    "collators.language": "collators.kinds",
    "collators.padding": "collators.kinds",
    "data": "table",
    "data.arrow": "table.arrow",
    "data.column_files": "store.column_files",
    "data.columns": "table.columns",
    "data.lengths": "table.lengths",
    "data.mixture": "mixing.mixture",
    "data.mixture_stream": "streams.mixture_stream",
    "data.precompute": "store.precompute",
    "data.ragged": "table.ragged",
    "data.store": "store.folders",
    "data.streams": "_core.passes",
    "data.table": "table.table",
    "hf": "models",
    "hf.attach": "adapters.attach",
    "hf.packing": "models.packing",
    "hf.verify": "models.verify",
    "planning.report": "cli.savings",
    "samplers.stream": "streams.batch_stream",
}


class _Moved(Loader):
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        return ModuleSpec(name, self, is_package=True) if package == "fastbatch" and module in _MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        now = import_module(f"fastbatch.{_MOVED[module.__name__.partition('.')[2]]}")
        vars(module).update({name: value for name, value in vars(now).items() if not name.startswith("__")})


def find_moved_modules() -> None:
    sys.meta_path.append(_Moved())
