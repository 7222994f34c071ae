"""Running a backbone on a layout, eagerly or compiled. The check and the real pass both come through here."""

from typing import Any, NamedTuple

from torch import nn

from fastbatch.common.nested import tensors_in
from fastbatch.models.known.call import Call, Forward
from fastbatch.models.layout.line import HostMask, Layout
from fastbatch.models.patching.compiling import let_vary, run_under
from fastbatch.models.patching.view import CopiedView, View
from fastbatch.models.running.method import Line, Method, Passes


class Job(NamedTuple):
    """All that one pass needs. `stock` is the backbone's `forward`, which takes the module first."""

    backbone: nn.Module
    stock: Forward
    method: Method
    call: Call
    layout: Layout
    context_mask: HostMask | None = None

    def gathered(self) -> Passes:
        return self.method.gather(self.backbone, self.call, self.layout, self.context_mask)


class Runner:
    def run(self, job: Job) -> Line:
        """Gathers the padded inputs, and gives the outputs for each token of the line."""
        return job.method.line(job.layout, self.outputs(job))

    def outputs(self, job: Job) -> list[Any]:
        module, arguments = job.gathered()
        return [job.stock(module, **named) for named in arguments]


class CompiledRunner(Runner):
    """`compiler` is as from `present_compiler`, and None where only the layers are compiled."""

    def __init__(self, compiler: object) -> None:
        self._compiler = compiler

    def outputs(self, job: Job) -> list[Any]:
        module, arguments = job.gathered()
        for _, tensor in tensors_in([job.call.mask, [] if job.layout.groups is None else arguments]):
            let_vary(tensor)
        copied = CopiedView(module) if self._compiler is not None and type(module) is View else None
        outputs = [run_under(self._compiler, job.stock, copied.module if copied else module, **x) for x in arguments]
        if copied is not None:
            copied.write_back()
        return outputs
