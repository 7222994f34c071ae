"""A stand-in for CUDA graphs on the CPU, and a count of what is captured and replayed on either device.

A capture records operators with the places of their tensors, and a replay runs them again in those places. As on a GPU:

- A capture leaves no result, changes no tensor and does not move the generator. A read by the host makes it fail.
- A graph does not keep alive the tensors that were made outside it.
- A replay spoils what the other graphs of its pool hold, and a backward graph spoils what its forward graph saved.
- A draw has an offset from the graph's start, which checkpointing can save and set. A graph that ends at the offset
  where it began never reads the generator.
"""

import weakref
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from unittest import mock

import plain_kernels
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from fastbatch.models.running import cuda

aten = torch.ops.aten
WAIT = "called a synchronizing CUDA operation"
# Under inference mode, a dispatch mode gets these whole.
READS = aten.item, aten.is_nonzero, aten.nonzero_numpy, aten.argwhere
NEVER_READ = 0
UNWRITTEN = aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided


def tensors_in(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def waits(operator, args, kwargs):
    """Whether the operator would wait for the device."""
    packet = operator.overloadpacket
    if packet in (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_):
        fills = packet is not aten.index and args[2].ndim == 0 and len(args[1]) == 1
        return not fills and any(index is not None and index.dtype == torch.bool for index in args[1])
    if packet is aten.repeat_interleave:
        return len(tensors_in(args)) > (operator is not aten.repeat_interleave.Tensor) and not kwargs.get("output_size")
    return packet in READS or bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operator.tags})


class NoTransfers(TorchFunctionMode):
    """Refuses copies between host and device, which on a CPU are no operators."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        uploads = name in ("tensor", "as_tensor") and kwargs.get("device") and not torch.is_tensor(args[0])
        if uploads or name in ("tolist", "numpy", "cpu", "new_tensor"):
            raise RuntimeError(f"{WAIT}: {name}")
        return function(*args, **kwargs)


class NoWaits(TorchDispatchMode):
    """Refuses operators that wait. `torch.rand([])`, as LayerDrop calls it, is on the host, and so may be read."""

    def __init__(self):
        super().__init__()
        self.on_host = weakref.WeakSet()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, given = kwargs or {}, tensors_in((args, kwargs))
        is_on_host = all(tensor.untyped_storage() in self.on_host for tensor in given)
        is_on_host = is_on_host if given else operator.overloadpacket is aten.rand and not args[0]
        if not is_on_host and waits(operator, args, kwargs):
            raise RuntimeError(f"{WAIT}: {operator}")
        result = self.run(operator, args, kwargs)
        self.on_host.update(tensor.untyped_storage() for tensor in tensors_in(result) if is_on_host)
        return result

    def run(self, operator, args, kwargs):
        return operator(*args, **kwargs)


class Place:
    """Where a tensor lay when it was captured."""

    def __init__(self, tensor):
        self.storage, self.dtype = weakref.ref(tensor.untyped_storage()), tensor.dtype
        self.layout = tensor.storage_offset(), tensor.shape, tensor.stride()

    def tensor(self):
        storage, (_, shape, _) = self.storage(), self.layout
        if not shape.numel():
            return torch.empty(shape, dtype=self.dtype)
        assert storage is not None, f"a graph uses a freed tensor of {self.dtype} and shape {tuple(shape)}"
        return torch.empty(0, dtype=self.dtype).set_(storage, *self.layout)


def state_name():
    """Names the generator's state. Captures all start from one seed, so in them it names an offset."""
    return hash(torch.get_rng_state().numpy().tobytes())


class Capture(NoWaits):
    def __init__(self, graph):
        super().__init__()
        self.graph, self.overwritten = graph, {}

    def run(self, operator, args, kwargs):
        graph, given = self.graph, tensors_in((args, kwargs))
        named = dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False)) | kwargs
        written = [named.get(x.name) for x in operator._schema.arguments if x.alias_info and x.alias_info.is_write]
        written = [] if torch.Tag.inplace_view in operator.tags else tensors_in(written)
        for storage in (tensor.untyped_storage() for tensor in written):
            if storage not in graph.made and storage not in self.overwritten:
                self.overwritten[storage] = storage.clone()
        # Numbers from the host become arguments of the kernels.
        constants = [x for x in given if not x.ndim or operator.overloadpacket is aten.lift_fresh]
        graph.constants.update(tensor.untyped_storage() for tensor in constants)
        places, old = tree_map_only(torch.Tensor, Place, (args, kwargs)), {x.untyped_storage() for x in given}
        graph.used.update(old)

        draws = torch.Tag.nondeterministic_seeded in operator.tags
        before = state_name() if draws else None
        result = operator(*args, **kwargs)
        offsets = (before, after) if draws and (after := state_name()) != before else None

        new = {n: tensor for n, tensor in enumerate(tensors_in(result)) if tensor.untyped_storage() not in old}
        graph.made.update({tensor.untyped_storage(): tensor.is_floating_point() for tensor in new.values()})
        if (new or written) and operator.overloadpacket not in UNWRITTEN:
            graph.steps.append((operator, places, {n: Place(tensor) for n, tensor in new.items()}, offsets))
        return result


class Pool:
    def __init__(self):
        self.graphs = weakref.WeakSet()
        # The generator's state, by the name of the state at a replay's start and by the offset from there.
        self.states = {}


class Graph:
    def __init__(self, pool):
        self.pool, self.steps, self.is_spoilt = pool, [], False
        # `made` says of each storage that the capture made whether it holds floats.
        self.made, self.constants, self.used = {}, set(), weakref.WeakSet()
        self.start = self.end = None
        pool.graphs.add(self)

    def spoil(self):
        for storage, has_floats in () if self.is_spoilt else self.made.items():
            if has_floats:
                storage.fill_(255)  # NaN, in each dtype.
        self.is_spoilt = True

    def replay(self):
        """Modes see nothing of it, as the host launches no operator."""
        with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.autocast("cpu", enabled=False):
            others = [graph for graph in self.pool.graphs if graph is not self]
            for graph in others:
                if not any(storage in self.used for storage in graph.made):
                    graph.spoil()
            with torch.no_grad():
                self._run()
            self.is_spoilt = False
            for graph in others:
                graph.spoil()

    def _run(self):
        states, found = self.pool.states, torch.get_rng_state()
        base = state_name() if self.start != self.end else NEVER_READ
        if self.start != self.end:
            states[base, self.start] = found
        for operator, places, new, offsets in self.steps:
            if offsets and (base, offsets[0]) in states:
                torch.set_rng_state(states[base, offsets[0]])
            elif offsets:  # No replay has come this way, so any other numbers will do.
                torch.default_generator.manual_seed(hash((base, offsets[0])) % 2**31)
            args, kwargs = tree_map_only(Place, Place.tensor, places)
            results = tensors_in(operator(*args, **kwargs))
            for number, place in new.items():
                place.tensor().copy_(results[number])
            if offsets:
                states[base, offsets[1]] = torch.get_rng_state()
        torch.set_rng_state(states.get((base, self.end), found))


class Recorder:
    """Has the methods of `fastbatch.models.running.cuda.Recorder`, and refuses calls in a wrong order."""

    def __init__(self, device):
        self.is_recording = self.is_capturing = self.is_warm = False

    def new_pool(self):
        return Pool()

    @contextmanager
    def recording(self):
        assert not self.is_recording
        with mock.patch.object(self, "is_recording", True):
            yield

    @contextmanager
    def rehearsing(self):
        assert self.is_recording and not self.is_capturing
        with NoTransfers(), NoWaits():
            yield
        self.is_warm = True

    @contextmanager
    def capturing(self, pool):
        assert self.is_recording and self.is_warm and not self.is_capturing
        capture, state = Capture(graph := Graph(pool)), torch.get_rng_state()
        torch.default_generator.manual_seed(20)
        graph.start = state_name()
        try:
            # transformers asks this, and then takes branches that read nothing.
            says_so = mock.patch("torch.cuda.is_current_stream_capturing", lambda: True)
            with mock.patch.object(self, "is_capturing", True), says_so, NoTransfers(), capture:
                yield graph
            graph.end = state_name()
        finally:
            torch.set_rng_state(state)
            with _disable_current_modes():
                graph.spoil()
                for storage, before in capture.overwritten.items():
                    storage.copy_(before)

    def position(self):
        assert not self.is_capturing
        return torch.get_rng_state()

    def seek(self, position):
        assert not self.is_capturing
        torch.set_rng_state(position)

    def release_cache(self):
        assert not self.is_capturing

    def bytes_held(self, pools):
        sizes = ([sum(storage.nbytes() for storage in graph.made) for graph in pool.graphs] for pool in pools)
        return sum(max(of_pool, default=0) for of_pool in sizes)


@dataclass
class Counts:
    """What the product has asked of its recorders. A forward and a backward graph count as two."""

    captures: int = 0
    failed_captures: int = 0
    replays: int = 0
    pools: int = 0
    alive: weakref.WeakSet = field(default_factory=weakref.WeakSet)
    # A test's fault: it is called in the place of each replay, with the real one and the number of the capture.
    instead_of_replay: object = None


class CountedGraph:
    def __init__(self, graph, counts):
        self.graph, self.counts, self.number = graph, counts, counts.captures
        counts.captures += 1
        counts.alive.add(self)

    def replay(self):
        self.counts.replays += 1
        if self.counts.instead_of_replay is None:
            self.graph.replay()
        else:
            self.counts.instead_of_replay(self.graph.replay, self.number)


def counting(base, counts):
    class CountingRecorder(base):
        def new_pool(self):
            counts.pools += 1
            return super().new_pool()

        @contextmanager
        def capturing(self, pool):
            counts.failed_captures += 1
            with super().capturing(pool) as graph:
                yield CountedGraph(graph, counts)
            counts.failed_captures -= 1

    return CountingRecorder


@contextmanager
def graphs_on(device):
    """Lets the product replay on "cpu" or "cuda", and gives the counts. No capture may fail: that harms a process."""
    counts = Counts()
    with ExitStack() as stack:
        recorder = counting(Recorder if device == "cpu" else cuda.Recorder, counts)
        stack.enter_context(mock.patch.object(cuda, "Recorder", recorder))
        if device == "cpu":
            stack.enter_context(mock.patch.object(cuda, "DEVICES", ("cpu",)))
            stack.enter_context(plain_kernels.registered(notes=False))
        yield counts
    assert not counts.failed_captures, "a capture failed, which a rehearsal should have prevented"
