"""Replay from real CUDA graphs. `test_replay.py` has the same runs with the stand-in, whose rules are tested here."""

import pytest
import recorded_graphs
import replay_runs as runs
import replayed_trainers as trainers
import torch
from torch.utils.checkpoint import checkpoint

from fastbatch.models.running import cuda

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request):
    return request.param


@pytest.fixture
def recorder(device):
    return (cuda.Recorder if device == "cuda" else recorded_graphs.Recorder)(torch.empty(0, device=device).device)


def dropped(x):
    return torch.nn.functional.dropout(x, 0.5).sin()


def test_a_capture_changes_nothing_and_a_replay_draws_as_an_eager_call_does(recorder, device):
    x, total = torch.ones(999, device=device), torch.zeros(999, device=device)
    torch.manual_seed(0)
    expected = [dropped(x), dropped(2 * x), dropped(x)]
    with recorder.recording():
        with recorder.rehearsing():
            dropped(x).add_(x)
        torch.manual_seed(0)
        with recorder.capturing(pool := recorder.new_pool()) as graph:
            total.add_(output := dropped(x))
    assert not total.any() and recorder.bytes_held([pool]) >= output.nbytes
    graph.replay()
    assert torch.equal(output, expected[0])
    x.mul_(2)
    graph.replay()
    assert torch.equal(total, expected[0] + expected[1]) and torch.equal(dropped(x / 2), expected[2])


@pytest.mark.parametrize("seeks", [True, False])
def test_checkpointed_layers_draw_the_same_again_only_if_the_generator_is_set_back(recorder, device, seeks):
    def layers(x):
        return checkpoint(dropped, checkpoint(dropped, x, use_reentrant=False), use_reentrant=False)

    x, pull, pool = torch.ones(999, device=device), torch.ones(999, device=device), recorder.new_pool()
    with recorder.recording():
        with recorder.rehearsing():
            torch.autograd.grad(layers(leaf := x.detach().requires_grad_()), leaf, pull)
        with recorder.capturing(pool) as forward:
            output = layers(leaf := x.detach().requires_grad_())
        with recorder.capturing(pool) as backward:
            (found,) = torch.autograd.grad(output, leaf, pull)
            torch.rand(1, device=device)
    for seed in range(2):
        torch.manual_seed(seed)
        (expected,) = torch.autograd.grad(layers(leaf := x.detach().requires_grad_()), leaf, pull)
        torch.manual_seed(seed)
        start = recorder.position()
        forward.replay()
        if seeks:
            recorder.seek(start)
        backward.replay()
        assert torch.equal(found, expected) == seeks


@pytest.mark.parametrize(
    "wait",
    [float, torch.Tensor.tolist, torch.nonzero, lambda x: x[x > 0], lambda x: torch.tensor([1, 2], device=x.device)],
    ids=["float", "tolist", "nonzero", "mask", "upload"],
)
def test_a_wait_raises_in_a_rehearsal_and_does_no_harm(recorder, device, wait):
    x = torch.ones(1, device=device)
    with recorder.recording(), pytest.raises(RuntimeError, match="synchronizing"), recorder.rehearsing():
        wait(x)
    assert 0 <= float(torch.rand(1, device=device)) < 1


@needs_cuda
@pytest.mark.parametrize("name", runs.SET_UPS)
def test_replay_gives_the_eager_result(name):
    make, options = runs.SET_UPS[name]
    runs.check_replayed("cuda", make, **options)


@needs_cuda
@pytest.mark.parametrize("name", runs.AGAINST_STOCK)
def test_replay_gives_the_stock_result(name):
    make, options = runs.AGAINST_STOCK[name]
    runs.check_against_stock("cuda", make, **options)


@needs_cuda
@pytest.mark.parametrize("name", trainers.TRAININGS)
def test_trainer_makes_the_same_run(tmp_path, name):
    trainers.check_training("cuda", tmp_path, *trainers.TRAININGS[name])


@needs_cuda
def test_hooks_on_weights_run_once_a_step_and_do_not_spoil_a_capture():
    runs.check_weights_in_use("cuda")


@needs_cuda
def test_other_draws_in_the_backward_graph_are_caught():
    runs.check_other_draws_in_the_backward_pass("cuda")


# These come last, since a capture that failed would spoil the tests after it.
@needs_cuda
@pytest.mark.parametrize("name", runs.EAGER)
def test_what_cannot_be_captured_runs_eagerly(name):
    make, options = runs.EAGER[name]
    runs.check_eager("cuda", make, **options)


@needs_cuda
def test_a_wait_does_the_process_no_harm_and_leaves_no_memory_behind():
    runs.check_after_a_wait("cuda")
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    torch.empty(1 << 28, device="cuda")
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= before


@needs_cuda
def test_a_mixture_of_experts_is_right():
    runs.check_mixture("cuda")
