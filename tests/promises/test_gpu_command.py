import re

import gpu
import pytest
import torch


@pytest.mark.skipif(torch.cuda.is_available(), reason="it would run")
def test_without_a_gpu_it_says_so():
    with pytest.raises(SystemExit, match="no CUDA device"):
        gpu.main()


def test_it_names_every_test_that_needs_cuda():
    needing = [
        path for path in gpu.ROOT.glob("tests/*/test_*.py") if re.search(r"skipif\(not torch.cuda", path.read_text())
    ]
    assert {gpu.ROOT / own.partition("::")[0] for own in gpu.CHECKS} == set(needing)
    for path, _, name in (own.partition("::") for own in gpu.CHECKS):
        assert f"def {name}" in (gpu.ROOT / path).read_text()
