"""Replaying flat passes from graphs: which graph serves a pass, when one is made, and when the pass runs eagerly."""

import threading
import time
import weakref
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.backends.cuda import flash_sdp_enabled, mem_efficient_sdp_enabled

from fastbatch.common.nested import distinct_tensors, with_tensors
from fastbatch.models.known import upstream
from fastbatch.models.known.call import autocast_of
from fastbatch.models.running import cuda
from fastbatch.models.running.capture import Capture, Gradients, Graphs, Tensors, inputs_of
from fastbatch.models.running.runner import Job, Runner

MOST_GRAPHS = 48
# One for each forward pass that awaits its backward pass, as of an anchor, a positive and a negative, and one more.
MOST_POOLS = 4


class Captured(NamedTuple):
    graphs: int = 0
    seconds: float = 0.0
    bytes_held: int = 0


class _Ticket:
    """Lives from a forward pass until its backward pass, or until autograd lets go of the pass."""


class _Pool:
    """Memory that graphs of all sizes share."""

    def __init__(self, handle: object) -> None:
        self.handle, self.graphs = handle, dict[Hashable, Graphs]()
        self.holder: Callable[[], _Ticket | None] = lambda: None


class Replayer(Runner):
    """Serves one backbone. `settings` gives what its Python decides by, and `say` tells why a pass is eager."""

    def __init__(self, modules: list[nn.Module], settings: Callable[[], Hashable], say: Callable[[str], None]) -> None:
        self._tables, self._names = zip(*upstream.tensor_places(modules), strict=True)
        self._settings, self._say, self._lock = settings, say, threading.RLock()
        self._places: object = None
        self._graphs, self._seconds = 0, 0.0
        # Why no more passes are replayed, if so.
        self.ending = ""
        self._free()

    def _free(self) -> None:
        self._recorder: cuda.Recorder | None = None
        self._pools: list[_Pool] = []
        self._gradients: dict[tuple[int, ...], Gradients] = {}
        self._checked: set[Hashable] = set()

    def captured(self) -> Captured:
        buffers = sum(buffer.nbytes for gradients in self._gradients.values() for buffer in gradients.buffers)
        pools = self._recorder.bytes_held([pool.handle for pool in self._pools]) if self._recorder else 0
        return Captured(self._graphs, self._seconds, buffers + pools)

    def close(self) -> None:
        """Gives the graphs' memory back to the device."""
        recorder = self._recorder
        self._free()
        if recorder is not None:
            recorder.release_cache()

    def outputs(self, job: Job) -> list[Any]:
        inputs = inputs_of(job.gathered(), job.layout)
        with self._lock:
            found = self._graphs_for(job, (job.layout.key, *((x.shape, x.dtype) for x in inputs)))
            if found is None:
                return _eagerly(job)
            (pool, graphs, settings), recorder = found, self._recorder
            upstream.copy_all(graphs.inputs, inputs)
            weights = [graphs.gradients.weights[number] for number in graphs.used]
            again = partial(self._differentiate_eagerly, job, settings, autocast_of(job.call.inputs.device))
            # Freeing any graph frees its stream's workspace, so a pass that awaits its backward holds all pools.
            outputs = _replay((recorder, self._pools), pool, graphs, again, *weights)
            return [with_tensors(graphs.output, graphs.outputs, outputs)]

    def _weights(self) -> Tensors:
        """Gives the weights that train now. Graphs are dropped if a weight or a buffer has moved."""
        tensors: Any = [x for x in map(dict.get, self._tables, self._names) if x is not None]
        if (places := [(x.data_ptr(), x.dtype, x.stride()) for x in tensors]) != self._places:
            self.close()
            self._places = places
            if len({x.device for x in tensors if isinstance(x, nn.Parameter)}) > 1:
                self._end("its weights are spread over several devices")
        return list({id(x): x for x in tensors if x.requires_grad}.values()) if torch.is_grad_enabled() else []

    def _kind(self, job: Job, weights: Tensors) -> tuple[Hashable, ...]:
        """Gives all that Python decides in a pass, but for the shapes."""
        kernels = flash_sdp_enabled(), mem_efficient_sdp_enabled(), upstream.matmul_precision()
        call = job.call.kind, repr(job.call.options), autocast_of(job.call.inputs.device), job.layout.key_index is None
        return self._settings(), tuple(map(id, weights)), call, kernels, torch.are_deterministic_algorithms_enabled()

    def _graphs_for(self, job: Job, shapes: Hashable) -> tuple[_Pool, Graphs, Hashable] | None:
        kind = self._kind(job, weights := self._weights())
        free = [pool for pool in self._pools if pool.holder() is None]
        for pool in free:
            if (graphs := pool.graphs.get((kind, shapes))) is not None:
                return pool, graphs, kind[0]
        if self.ending:
            return None
        if self._graphs >= MOST_GRAPHS or (not free and len(self._pools) >= MOST_POOLS):
            is_full = self._graphs >= MOST_GRAPHS
            self._say(f"it has made {MOST_GRAPHS} graphs" if is_full else "too many passes await their backward pass")
            return None
        start = time.perf_counter()
        try:
            return self._capture(job, weights, shapes, free[0] if free else None)
        except RuntimeError as error:
            reason = (
                "it waits for the device" if "synchroniz" in str(error) else f"it cannot be captured ({error!s:.200})"
            )
        finally:
            self._seconds += time.perf_counter() - start
        self._end(reason)  # Here the error no longer holds the pass's tensors.
        return None

    def _capture(
        self, job: Job, weights: Tensors, shapes: Hashable, pool: _Pool | None
    ) -> tuple[_Pool, Graphs, Hashable] | None:
        recorder = self._recorder = self._recorder or cuda.Recorder(job.call.inputs.device)
        if is_first := self._kind(job, weights) not in self._checked:
            # Layers that set themselves up in their first pass may wait for the device this once.
            position = recorder.position()
            with torch.no_grad(), torch.autocast(*autocast_of(job.call.inputs.device), cache_enabled=False):
                try:
                    Runner().outputs(job)
                finally:
                    recorder.seek(position)
        kind = self._kind(job, weights)
        if (trained := tuple(map(id, weights))) not in self._gradients:
            with torch.inference_mode(False):
                self._gradients[trained] = Gradients(weights)
        capture = Capture(job, self._gradients[trained], recorder)
        if is_first:
            capture.rehearse()
        if pool is None:
            self._pools.append(pool := _Pool(recorder.new_pool()))
        graphs = pool.graphs[kind, shapes] = capture.graphs(pool.handle)
        self._graphs += 1
        if is_first and not capture.agrees(graphs):
            self._end("its first replay differed from the eager pass")
            return None
        self._checked.add(kind)
        return pool, graphs, kind[0]

    def _end(self, reason: str) -> None:
        self.ending = reason
        self.close()
        self._say(reason)

    def _differentiate_eagerly(
        self, job: Job, settings: Hashable, autocast: Any, weights: Tensors, pulls: dict[int, torch.Tensor]
    ) -> tuple[torch.Tensor | None, ...]:
        """Runs the pass again, for a backward pass that the graph cannot serve."""
        if settings != self._settings():
            raise RuntimeError(
                "This backward pass must run a replayed pass again, but the model's mode or adapters have changed "
                "since. Leave out cuda_graphs=True."
            )
        with torch.enable_grad(), torch.autocast(*autocast):
            outputs = distinct_tensors(_eagerly(job))
        pulled, is_differentiated = [outputs[number] for number in pulls], torch.is_grad_enabled()
        return torch.autograd.grad(
            pulled, weights, [*pulls.values()], create_graph=is_differentiated, allow_unused=True
        )


def _eagerly(job: Job) -> list[Any]:
    return Runner().outputs(job._replace(layout=job.layout._replace(is_replayed=False)))


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, owners: Any, pool: _Pool, graphs: Graphs, again: Any, *weights: torch.Tensor) -> Any:
        ctx.parts, ctx.position, ctx.ticket = (owners, graphs, again), owners[0].position(), _Ticket()
        ctx.save_for_backward(*weights)  # So that autograd objects if one is changed before the backward pass.
        ctx.set_materialize_grads(False)
        pool.holder = weakref.ref(ctx.ticket) if weights else pool.holder
        graphs.forward.replay()
        outputs = [output.clone() for output in graphs.outputs]
        ctx.mark_non_differentiable(*(x for number, x in enumerate(outputs) if number not in graphs.pulls))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *given: torch.Tensor | None) -> Any:
        ((recorder, _), graphs, again), weights = ctx.parts, ctx.saved_tensors
        pulls = {number: pull for number, pull in enumerate(given) if pull is not None and number in graphs.pulls}
        position = recorder.position()
        recorder.seek(ctx.position)  # Layers that run again must draw what they drew at first.
        try:
            # The graph uses up what the forward pass saved, gives no second derivative, and pulls on the last layer.
            if ctx.ticket is None or torch.is_grad_enabled() or 0 not in pulls:
                return None, None, None, None, *(again(weights, pulls) if pulls else [None] * len(weights))
            for number, static in graphs.pulls.items():
                static.copy_(pulls[number]) if number in pulls else static.zero_()
            graphs.backward.replay()
        finally:
            recorder.seek(position)
        parts, ctx.ticket = graphs.gradients.parts_of(graphs.gradients.copied()), None
        return None, None, None, None, *(parts[number] for number in graphs.used)


_replay: Callable[..., Any] = _Replay.apply
