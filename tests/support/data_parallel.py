"""nn.DataParallel over two CPU devices: torch's own code, with its copies between devices replaced by clones."""

import importlib
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.nn.parallel import scatter_gather


def use_two_devices(monkeypatch):
    """A trainer then needs `args._n_gpu = 2`, and its batch size worked out again: see `on_two_devices`."""
    replicating = importlib.import_module("torch.nn.parallel.replicate")

    def set_up(self, module):
        torch.nn.Module.__init__(self)
        self.module, self.device_ids, self.output_device, self.dim = module, [0, 1], 0, 0
        self.src_device_obj = torch.device("cpu")

    def clones(tensors, devices, detach=False):
        return [[tensor.detach().clone() if detach else tensor.clone() for tensor in tensors] for _ in devices]

    def in_threads(_, replicas, inputs, options):
        modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")

        def run(replica, args, kwargs):
            with torch.set_grad_enabled(modes[0]), torch.autocast("cpu", enabled=modes[1]):
                return replica(*args, **kwargs)

        with ThreadPoolExecutor(len(replicas)) as pool:
            return list(pool.map(run, replicas, inputs, options))

    monkeypatch.setattr(torch.nn.DataParallel, "__init__", set_up)
    monkeypatch.setattr(torch.nn.DataParallel, "parallel_apply", in_threads)
    monkeypatch.setattr(replicating, "_broadcast_coalesced_reshape", clones)
    monkeypatch.setattr(
        scatter_gather.Scatter, "apply", lambda devices, _, dim, tensor: tensor.chunk(len(devices), dim)
    )
    monkeypatch.setattr(scatter_gather.Gather, "apply", lambda _, __, *parts: torch.cat(torch.atleast_1d(parts)))


def on_two_devices(trainer):
    trainer.args._n_gpu = 2
    trainer._train_batch_size = trainer.args.train_batch_size
    return trainer
