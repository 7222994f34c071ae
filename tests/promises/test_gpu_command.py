"""`make gpu`, as far as a CPU can try it."""

import json
import os
import subprocess
import sys

import pytest
import results
import torch
from gpu import checks, data, report
from gpu.jobs import Entry, attach_options, entries_of
from gpu.measuring import measure
from gpu.trainers import make_trainer


def command(*arguments):
    paths = os.pathsep.join([str(results.ROOT), str(results.ROOT / "bench")])
    options = {"env": os.environ | {"PYTHONPATH": paths}, "capture_output": True, "text": True}
    return subprocess.run([sys.executable, "-m", "gpu", *arguments], **options)


def result_of(contender, median_ms, **changes):
    result = {"job": "lora", "contender": contender, "steps": 20, "tiny": False, "layers": None, "rehearsal": False}
    result |= {"date": "2027-01-02", "commit": "abc1234", "versions": {"torch": "2.11.0"}, "loss": 12.0}
    result |= {"machine": {"cpu": "EPYC", "cores": 16, "gpu": "H100"}, "tokens_in_step": 1000, "median_ms": median_ms}
    return result | dict.fromkeys(["whole_s", "mean_ms", "tokens_per_s", "allocated_gb", "reserved_gb"], 1.0) | changes


@pytest.fixture
def recorded(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "RESULTS", tmp_path / "results.json")

    def record(*lines):
        (tmp_path / "lines").write_text("\n".join(map(json.dumps, lines)))
        report.record([tmp_path / "lines"], None)
        return json.loads(results.RESULTS.read_text())["gpu"]

    return record


def test_the_help_names_the_wheels():
    assert all(wheel in command("--help").stdout for wheel in ("datasets", "liger-kernel"))


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="it would run")
def test_without_a_gpu_it_says_so():
    ended = command()
    assert ended.returncode == 1 and "no CUDA device" in ended.stderr


def test_the_checks_name_tests_that_exist():
    for test in checks.cuda_tests():
        path, _, name = test.partition("::")
        assert f"def {name}" in (results.ROOT / path).read_text("utf-8")


def test_picks_give_jobs_steps_and_contenders():
    entries = entries_of(["lora/9:graphs,stock", "qnli32"], "packing,attach", 5)
    assert entries == [Entry("lora", "stock", 9), Entry("lora", "graphs", 9), Entry("qnli32", "attach", 5)]
    assert attach_options("liger+graphs+pass_tokens=0") == {"cuda_graphs": True, "pass_tokens": 0}
    assert attach_options("attach") == {} and attach_options("liger") is None


@pytest.mark.parametrize("pick", ["bert", "lora:atach", "lora/1", "lora:pass_tokens"])
def test_a_wrong_pick_is_refused(pick):
    with pytest.raises(ValueError, match=r"jobs are|words are|too few steps"):
        entries_of([pick], None, None)


def test_made_up_texts_have_the_drawn_lengths():
    lengths = data.lengths_of_columns("preferences", 50, tiny=False)
    for name, texts in data.text_columns(lengths).items():
        assert [len(row) for row in data.make_tokenizer()(texts)["input_ids"]] == lengths[name].tolist()


@pytest.mark.parametrize("job", ["qnli32", "lora", "dpo", "embed"])
def test_a_tiny_job_has_the_stock_loss_and_counts_its_tokens(job):
    measured = {}
    for contender in "stock", "attach":
        entry = Entry(job, contender, 2, tiny=True)
        trainer, tokens_in_step = make_trainer(entry)
        measured[contender] = measure(entry, trainer, tokens_in_step)
        if job in ("lora", "dpo"):
            assert trainer._total_train_tokens == 2 * tokens_in_step
            assert measured[contender]["loss"] == pytest.approx(measured["stock"]["loss"], rel=1e-4)
        assert trainer.state.epoch == 1
    assert measured["attach"]["log"] and not measured["stock"]["log"]


def test_results_are_recorded_against_the_faster_baseline_and_for_each_token(recorded):
    run = recorded(
        result_of("stock", 900),
        result_of("nocudnn", 800),
        result_of("packing", 300, tokens_in_step=2000, loss=11.0),
        result_of("graphs", 400),
        result_of("graphs", 100),
        result_of("graphs", 1, rehearsal=True),
    )
    assert {ratio["peer"]: ratio["speed"] for ratio in run["ratios"]} == {"stock": 8, "packing": 1.5}
    assert (run["machine"]["gpu"], run["versions"], run["commit"]) == ("H100", {"torch": "2.11.0"}, "abc1234")
    assert "2 x 4 | 20 | 800, 100 |" in results.with_tables("<!-- gpu --><!-- end -->")


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"loss": 12.5}, "stock's is 12"),
        ({"machine": {"gpu": "H200"}}, "devices"),
        ({"commit": None}, "commit"),
    ],
)
def test_doubtful_results_are_not_recorded(recorded, changes, reason):
    with pytest.raises(SystemExit, match=reason):
        recorded(result_of("stock", 800), result_of("attach", 200, **changes))


@pytest.mark.slow
def test_a_race_runs_in_a_process_of_its_own_and_is_profiled(tmp_path):
    out = tmp_path / "lines"
    ended = command("races", "qnli32/8:stock", "--tiny", "--profile", f"--out={out}")
    assert ended.returncode == 0 and "qnli32:stock 8 steps" in ended.stdout
    (result,) = map(json.loads, out.read_text().splitlines())
    assert len(result["steps_ms"]) == 8 and "training_step" in result["profile"]
