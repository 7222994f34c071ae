"""Running real processes, with time-outs."""

import atexit
import faulthandler
import gc
import os
import subprocess
import sys
from pathlib import Path

SUPPORT = Path(__file__).parent


def start_python(*arguments, **options):
    paths = os.pathsep.join(filter(None, [str(SUPPORT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": paths, **options.pop("env", {})}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )


def finish(process, status=0, timeout=300):
    try:
        out, errors = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        process.terminate()  # torchrun passes this on to its ranks.
        raise AssertionError(f"timed out:\n{process.communicate()[1][-4000:]}") from None
    assert process.returncode == status, errors[-6000:]
    return out


def run_python(*arguments, status=0, **options):
    return finish(start_python(*arguments, **options), status)


def run_on_two_ranks(script, folder, **environment):
    """Runs a script of this folder under torchrun, and returns what each rank saved."""
    import socket

    import torch

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    run_python(*launch, SUPPORT / script, folder, env={"OMP_NUM_THREADS": "1", **environment})
    return [torch.load(folder / f"rank{rank}.pt", weights_only=False) for rank in range(2)]


def run_as_rank(runs):
    """The other side of `run_on_two_ranks`. Each run is a function of the folder, and its further arguments."""
    folder, results = Path(sys.argv[1]), {}
    for run, *case in runs:
        gc.collect()
        gc.freeze()  # As before each test.
        faulthandler.dump_traceback_later(120, exit=True)  # A rank that waits for ever says where.
        results[(run.__name__, *case)] = run(folder, *case)
    end_rank(folder, results)


def end_rank(folder, results):
    """Saves a rank's results, waits for the other, and ends the process without taking the interpreter down.

    Gloo's threads outlive `destroy_process_group` while a model holds the group. One that frees a tensor while the
    interpreter is taken down aborts the process, with "terminate called without an active exception".
    """
    import torch

    torch.save(results, folder / f"rank{os.environ['RANK']}.pt")
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
    atexit._run_exitfuncs()  # They end the loaders' workers.
    os._exit(0)
