"""The modules around a backbone: a stock head, and the model that the user handed over."""

from contextlib import AbstractContextManager, ExitStack
from typing import Any

from torch import nn

from fastbatch.models.call import Arguments
from fastbatch.models.compiling import is_recording, only_callees_compiled, uncompiled
from fastbatch.models.directions import Directions, directed
from fastbatch.models.head import Head, Steering
from fastbatch.models.kinds import has_other_ranks
from fastbatch.models.patch import Patch
from fastbatch.models.reading import ReadingTrial


class OuterPatch(Patch):
    def __init__(self, module: nn.Module, head: Head | None, is_tried: bool) -> None:
        super().__init__(module)
        self.head = head
        self._trials: dict[tuple[object, ...], ReadingTrial] | None = {} if is_tried else None

    @only_callees_compiled
    def __call__(self, *args: object, **kwargs: object) -> Any:
        if not self.active:
            return self.stock(*args, **kwargs)
        return self._steered(args, kwargs, self._tried(args, kwargs))

    @only_callees_compiled
    def _steered(self, args: tuple[object, ...], kwargs: Arguments, tried: Directions) -> Any:
        args, steering, setting = self._steer(args, kwargs, tried)
        with setting:
            output = self.stock(*args, **steering.arguments)
        return self._finish(steering, output)

    @uncompiled
    def _tried(self, args: tuple[object, ...], kwargs: Arguments) -> Directions:
        if self._trials is None or is_recording():
            return Directions()
        # One rank's batch may lack an argument that another's has.
        names = None if has_other_ranks() else frozenset(name for name, value in kwargs.items() if value is not None)
        kind = self.module.training, len(args), names
        trial = self._trials.setdefault(kind, ReadingTrial())
        return trial.directions(self.module, lambda own: self._steered(own[0], own[1], Directions()), (args, kwargs))

    @uncompiled
    def _steer(
        self, args: tuple[object, ...], kwargs: Arguments, tried: Directions
    ) -> tuple[tuple[object, ...], Steering, AbstractContextManager[object]]:
        arguments = self.by_name(args, kwargs)
        steering = Steering(kwargs, Directions())
        if self.head is not None and arguments is not None:
            args, steering = (), self.head.steer(self.module, self.stock, arguments)
        with ExitStack() as setting:
            setting.enter_context(directed(tried))
            setting.enter_context(directed(steering.directions))
            return args, steering, setting.pop_all()

    @uncompiled
    def _finish(self, steering: Steering, output: Any) -> Any:
        return output if steering.finish is None else steering.finish(output)
