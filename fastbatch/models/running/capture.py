"""Capturing one flat pass as a forward and a backward graph, and holding them against the eager pass."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch

from fastbatch.common.nested import distinct_tensors, with_tensors
from fastbatch.models.known import upstream
from fastbatch.models.known.kinds import rounding_of
from fastbatch.models.layout.line import Layout
from fastbatch.models.patching.scratch import own_graph
from fastbatch.models.running import cuda
from fastbatch.models.running.method import Passes
from fastbatch.models.running.runner import Job

Tensors = list[torch.Tensor]
# Both passes run the same kernels, so only the order of their sums may differ.
_ROUNDINGS, _LEAST_TOLERANCE = 4, 1e-4
# Small enough for float16's gradients not to overflow.
_PULL = 2**-8


class Gradients:
    """A buffer for each dtype, into which all backward graphs write the gradients of these weights."""

    def __init__(self, weights: Tensors) -> None:
        self._by_dtype = [[x for x in weights if x.dtype == dtype] for dtype in dict.fromkeys(x.dtype for x in weights)]
        self.weights = [weight for like in self._by_dtype for weight in like]
        self.buffers = [like[0].new_zeros(sum(map(torch.numel, like))) for like in self._by_dtype]

    def parts_of(self, buffers: Tensors) -> Tensors:
        pairs = zip(buffers, self._by_dtype, strict=True)
        return [part for buffer, like in pairs for part in upstream.views_like(buffer, like)]

    def clear(self) -> None:
        for buffer in self.buffers:
            buffer.zero_()

    def copied(self) -> Tensors:
        """Copies the buffers. `.grad` takes over the tensor that it is given, and the next replay writes them again."""
        return [buffer.clone() for buffer in self.buffers]


class Graphs(NamedTuple):
    forward: Any
    backward: Any
    # The tensors that they read and write. `outputs` are those of `output`, and `pulls` their gradients, if any.
    inputs: Tensors
    output: Any
    outputs: Tensors
    pulls: dict[int, torch.Tensor]
    gradients: Gradients
    # The numbers of the weights that get a gradient.
    used: list[int]


def inputs_of(passes: Passes, layout: Layout) -> Tensors:
    """Lists all that a pass reads of its batch."""
    given = *passes.arguments[0].values(), layout.cu_seqlens_q, layout.cu_seqlens_k, layout.key_index
    return [value for value in given if isinstance(value, torch.Tensor)]


class Capture:
    """Works on tensors of its own, and leaves the generator where it was."""

    def __init__(self, job: Job, gradients: Gradients, recorder: cuda.Recorder) -> None:
        self._job, self._gradients, self._recorder, self._start = job, gradients, recorder, recorder.position()
        self._device = job.call.inputs.device
        with torch.inference_mode(False):
            offsets = {name: getattr(job.layout, name) for name in ("cu_seqlens_q", "cu_seqlens_k", "key_index")}
            layout = job.layout._replace(**{name: x.clone() for name, x in offsets.items() if x is not None})
            self._passes = job._replace(layout=layout).gathered()
        self._inputs = inputs_of(self._passes, layout)
        self._expected: tuple[Tensors, Tensors] | None = None

    def rehearse(self) -> None:
        """Runs the pass eagerly, where a wait for the device raises. cuBLAS makes its workspaces meanwhile."""
        self._gradients.clear()
        with self._as_in_graphs() as differentiate, self._recorder.recording(), self._recorder.rehearsing():
            outputs = distinct_tensors(self._run())
            differentiate(outputs, self._made_up_pulls(outputs))
            self._expected = [output.detach() for output in outputs], self._gradients.copied()
        self._recorder.release_cache()

    def graphs(self, pool: object) -> Graphs:
        backward, used = None, []
        with self._as_in_graphs() as differentiate, self._recorder.recording():
            with self._recorder.capturing(pool) as forward:
                outputs = distinct_tensors(output := self._run())
                pulls = {number: torch.empty_like(x) for number, x in enumerate(outputs) if x.requires_grad}
            if pulls:
                with self._recorder.capturing(pool) as backward:
                    used = differentiate(outputs, pulls)
                    torch.rand(1, device=self._device)  # A graph that draws nothing new never reads the offset.
        static = [values.detach() for values in outputs]
        output = with_tensors(output, outputs, static)
        return Graphs(forward, backward, self._inputs, output, static, pulls, self._gradients, used)

    def agrees(self, graphs: Graphs) -> bool:
        """Whether a replay gives the rehearsal's outputs and gradients."""
        assert self._expected is not None
        self._gradients.clear()  # Or a backward graph that wrote nothing would pass with the rehearsal's gradients.
        graphs.forward.replay()
        found = [output.clone() for output in graphs.outputs], self._gradients.buffers
        self._recorder.seek(self._start)
        if graphs.backward is not None:
            for number, pull in self._made_up_pulls(graphs.outputs, graphs.pulls).items():
                graphs.pulls[number].copy_(pull)
            graphs.backward.replay()
            self._recorder.seek(self._start)
        tolerance = max(_ROUNDINGS * rounding_of(self._job.backbone, self._device), _LEAST_TOLERANCE)
        pairs = zip([*found[0], *found[1]], [*self._expected[0], *self._expected[1]], strict=True)
        # In place, since the gradients of a large model may not fit once more.
        return all(bool(tolerance * _norm(expected) >= _norm(expected.sub_(actual))) for actual, expected in pairs)

    def _run(self) -> Any:
        return self._job.stock(self._passes.module, **self._passes.arguments[0])

    def _made_up_pulls(self, outputs: Tensors, numbers: dict[int, Any] | None = None) -> dict[int, torch.Tensor]:
        generator = torch.Generator(self._device).manual_seed(0)
        pulled = [(n, x) for n, x in enumerate(outputs) if (x.requires_grad if numbers is None else n in numbers)]
        return {n: torch.randn(x.shape, generator=generator, device=x.device, dtype=x.dtype) * _PULL for n, x in pulled}

    @contextmanager
    def _as_in_graphs(self) -> Iterator[Callable[[Tensors, dict[int, torch.Tensor]], list[int]]]:
        """Gives the backbone new leaves over its weights' memory. The weights' own nodes belong to another stream."""
        kind, weights = self._device.type, self._gradients.weights
        leaves = {id(weight): weight.detach().requires_grad_() for weight in weights}

        def differentiate(outputs: Tensors, pulls: dict[int, torch.Tensor]) -> list[int]:
            if not pulls:
                return []
            with torch.autocast(kind, enabled=False):
                pulled = [outputs[number] for number in pulls]
                found = torch.autograd.grad(pulled, [*leaves.values()], [*pulls.values()], allow_unused=True)
            used = [number for number, gradient in enumerate(found) if gradient is not None]
            parts = self._gradients.parts_of(self._gradients.buffers)
            upstream.copy_all([parts[number] for number in used], [found[number] for number in used])
            return used

        with ExitStack() as stack:
            stack.callback(self._recorder.seek, self._start)
            stack.enter_context(own_graph())
            stack.enter_context(torch.set_grad_enabled(bool(weights)))
            # A cast that autocast had cached would be left out of the graph.
            stack.enter_context(
                torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), False)
            )
            for table, name in upstream.tensor_places(self._job.backbone.modules()):
                if id(table[name]) in leaves:
                    stack.callback(table.__setitem__, name, table[name])
                    table[name] = leaves[id(table[name])]
            yield differentiate


def _norm(values: torch.Tensor) -> torch.Tensor:
    norm: torch.Tensor = torch.linalg.vector_norm(values, dtype=torch.promote_types(values.dtype, torch.float32))
    return norm
