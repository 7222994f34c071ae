"""Checks, prints and records the races' results. A result is one line of the races' file."""

import json
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import results as recorded

from gpu.jobs import BASELINES, JOBS, attach_options

Result = dict[str, Any]
_COLUMNS = {
    "whole_s": "whole run, s",
    "median_ms": "median step, ms",
    "mean_ms": "mean step, ms",
    "tokens_per_s": "real tokens a second",
    "allocated_gb": "GB allocated",
    "reserved_gb": "GB reserved",
}


def _baselines(result: Result, results: list[Result]) -> list[Result]:
    same_work = [other for other in results if (other["job"], other["steps"]) == (result["job"], result["steps"])]
    return [other for other in same_work if other["contender"] in BASELINES]


def wrong_loss(result: Result, results: list[Result]) -> str | None:
    """Says what is wrong with a mean loss, if anything. Packs are other batches, so theirs need only be finite."""
    if not math.isfinite(result["loss"]):
        return f"the mean loss is {result['loss']}"
    baselines = _baselines(result, results)
    if not baselines or "packing" in result["contender"]:
        return None
    if math.isclose(result["loss"], baselines[0]["loss"], rel_tol=JOBS[result["job"]].tolerance):
        return None
    return f"the mean loss is {result['loss']:.4f}, and stock's is {baselines[0]['loss']:.4f}"


def describe(result: Result) -> str:
    line = (
        "{job}:{contender} {steps} steps in {whole_s:.1f} s (the first {first_step_s:.1f}); median {median_ms:.1f} ms, "
        "mean {mean_ms:.1f}; {tokens_per_s:,.0f} tokens/s; {allocated_gb:.2f} GB, {reserved_gb:.2f} reserved; "
        "loss {loss:.4f}"
    )
    lines = [line.format_map(result), *(f"    {logged}" for logged in result["log"])]
    if result["wrong_loss"]:
        lines.append(f"    FAILED: {result['wrong_loss']}")
    if "profile" in result:
        lines.append(result["profile"])
    return "\n".join(lines)


def _for_same_tokens(other: Result, result: Result, measure: str) -> float:
    """Scales another contender's time to as many real tokens as `result` has in a step."""
    return other[measure] * result["tokens_in_step"] / other["tokens_in_step"]


def summary(results: list[Result]) -> str:
    """Makes a table in which each time has its speed for each token beside it, against the faster baseline."""
    lines = [f"{'':26}{'median ms':>16}{'mean ms':>16}{'whole s':>16}{'GB':>7}{'reserved':>9}"]
    for result in sorted(results, key=lambda result: list(JOBS).index(result["job"])):
        line = f"{result['job']}:{result['contender']}".ljust(26)
        for measure in "median_ms", "mean_ms", "whole_s":
            times = [_for_same_tokens(baseline, result, measure) for baseline in _baselines(result, results)]
            line += f"{result[measure]:9.1f}" + (f"{min(times) / result[measure]:6.2f}x" if times else " " * 7)
        lines.append(f"{line}{result['allocated_gb']:7.2f}{result['reserved_gb']:9.2f}")
    return "\n".join(lines)


def _ratios(results: list[Result]) -> Iterator[recorded.Ratio]:
    """Compares our median steps with the faster baseline's, and with each peer's for the same number of tokens."""
    for ours in [result for result in results if attach_options(result["contender"]) is not None]:
        others = [other for other in results if other["job"] == ours["job"]]
        peers: dict[str, list[float]] = {}
        for other in [other for other in others if attach_options(other["contender"]) is None]:
            name = "stock" if other["contender"] in BASELINES else other["contender"]
            peers.setdefault(name, []).append(_for_same_tokens(other, ours, "median_ms") / 1e3)
        for peer, times in peers.items():
            seconds = ours["median_ms"] / 1e3
            yield recorded.Ratio(_title(ours), peer, seconds, min(times), min(times) / seconds, None)


def _title(result: Result) -> str:
    return f"{JOBS[result['job']].title}: {result['contender']}"


def _latest(files: list[Path]) -> list[Result]:
    """Reads each contender's last full measurement, among those with as many steps as its job's last one."""
    results = [json.loads(line) for file in files for line in file.read_text("utf-8").splitlines()]
    results = [r for r in results if not (r["tiny"] or r["layers"] or r["rehearsal"] or "profile" in r)]
    steps = {result["job"]: result["steps"] for result in results}
    latest = {(r["job"], r["contender"]): r for r in results if r["steps"] == steps[r["job"]]}
    return sorted(latest.values(), key=lambda result: list(JOBS).index(result["job"]))


def record(files: list[Path], commit: str | None) -> None:
    """Replaces the results named "gpu", with the machine and versions that they were measured on."""
    if not (results := _latest(files)):
        sys.exit("These files hold no full measurement. Tiny, shallow, rehearsed and profiled runs do not count.")
    if len(devices := {str(result["machine"]["gpu"]) for result in results}) > 1:
        sys.exit(f"These results are from several devices: {', '.join(sorted(devices))}. Record those of one.")
    for result in results:
        if wrong := wrong_loss(result, results):
            sys.exit(f"{_title(result)} cannot be recorded: {wrong}.")
    if not (commit := commit or results[-1]["commit"]):
        sys.exit("The results do not say which commit was measured. Pass --commit.")
    versions: dict[str, str] = {}
    for result in sorted(results, key=lambda result: "unsloth" in result["contender"]):  # Unsloth has an older TRL.
        versions |= {name: version for name, version in result["versions"].items() if name not in versions}
    figures = [
        recorded.Figure(_title(result), what, result[key])
        for result in results
        for key, what in {"steps": "steps", **_COLUMNS}.items()
    ]
    setting = {"date": results[-1]["date"], "machine": results[-1]["machine"], "versions": versions, "commit": commit}
    recorded.record("gpu", _ratios(results), figures, setting=setting)
    print(summary(results))
