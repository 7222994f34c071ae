"""The recorded results, in `results.json`, and the manual's tables of them.

Usage: python bench/results.py. It rewrites each table that stands between `<!-- NAME -->` and `<!-- end -->`.
"""

import datetime
import json
import os
import platform
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "bench" / "results.json"
PAGES = ROOT / "README.md", ROOT / "docs" / "benchmarks.md"
OURS = "fastbatch"
# A floor does less than the work, so the table gives our time as a multiple of its own.
FLOORS = "floor", "no padding", "a plain copy"
_PACKAGES = "torch", "transformers", "datasets", "trl", "sentence-transformers", "numpy"
# The README's rows, by their names in the results of the GPU and of the microbenchmarks.
_GPU_HEADLINES = {
    "LoRA SFT, Llama 1B, 2 x 4": "LoRA, Llama 1B, batch 2, accumulation 4",
    "LoRA SFT, Llama 8B, 2 x 4": "the same, Llama 8B",
    "QLoRA SFT, Llama 1B, 2 x 4": "QLoRA, Llama 1B",
    "LoRA DPO, Llama 1B, 2 x 4": "DPO with LoRA, Llama 1B",
    "BERT-base on QNLI, batch 32": "BERT-base, batch 32",
    "BERT-base on QNLI, batch 256": "the same, batch 256",
    "BERT-base embeddings, batch 64": "embeddings, batch 64",
}
_GPU_FIGURES = "median step, ms", "whole run, s", "GB reserved"


class Ratio(NamedTuple):
    """Median seconds, and how many times as fast ours is: in the median, and in a low and a high round."""

    work: str
    peer: str
    ours: float
    theirs: float
    speed: float
    spread: tuple[float, float] | None  # None for a single round.


class Figure(NamedTuple):
    """What is not a race."""

    work: str
    what: str
    value: float


def ratios_of(work: str, seconds: dict[str, list[float]]) -> Iterator[Ratio]:
    """Of each contender's rounds, which were taken in turns. The spread leaves out a tenth of them at each end."""
    for peer in [name for name in seconds if name != OURS]:
        speeds = sorted(theirs / ours for ours, theirs in zip(seconds[OURS], seconds[peer], strict=True))
        spread = speeds[len(speeds) // 10], speeds[-1 - len(speeds) // 10]
        yield Ratio(work, peer, median(seconds[OURS]), median(seconds[peer]), median(speeds), spread)


def record(
    name: str,
    ratios: Iterable[Ratio],
    figures: Iterable[Figure] = (),
    gpu: str | None = None,
    setting: dict[str, Any] | None = None,
) -> None:
    """Replaces the results of that name. For those measured elsewhere, `setting` has the date, machine and versions."""
    results = json.loads(RESULTS.read_text("utf-8")) if RESULTS.exists() else {}
    results[name] = {
        "date": datetime.date.today().isoformat(),
        "machine": machine(gpu),
        "versions": versions(),
        **(setting or {}),
        "ratios": [ratio._asdict() for ratio in ratios],
        "figures": [figure._asdict() for figure in figures],
    }
    rounded = json.loads(
        json.dumps(dict(sorted(results.items()))), parse_float=lambda text: float(f"{float(text):.4g}")
    )
    RESULTS.write_text(json.dumps(rounded, indent=1) + "\n", "utf-8")


def machine(gpu: str | None) -> dict[str, Any]:
    return {"cpu": _cpu(), "cores": os.cpu_count(), "gpu": gpu}


def _cpu() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return named[1] if named else platform.processor()


def versions(*more_packages: str) -> dict[str, str]:
    found = {"Python": platform.python_version()}
    for name in (*_PACKAGES, *more_packages):
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def tables(ratios: Iterable[Ratio], figures: Iterable[Figure] = ()) -> str:
    lines = []
    if ratios := list(ratios):
        lines += ["| work | fastbatch | against | its time | times as fast |", "|---|--:|---|--:|--:|"]
        for before, r in zip([None, *ratios], ratios, strict=False):
            ours = "| |" if before and before.work == r.work else f"| {r.work} | {_time(r.ours)}"
            lines.append(f"{ours} | {r.peer} | {_time(r.theirs)} | {_ratio(r)} |")
    by_work: dict[str, dict[str, float]] = {}
    for figure in figures:
        by_work.setdefault(figure.work, {})[figure.what] = figure.value
    columns: list[str] = []
    for work, values in by_work.items():
        if [*values] != columns:
            columns = [*values]
            lines += ["", f"| | {' | '.join(columns)} |", "|---|" + "--:|" * len(columns)]
        lines.append(f"| {work} | {' | '.join(map(_number, values.values()))} |")
    return "\n".join(lines).strip()


def _ratio(ratio: Ratio) -> str:
    is_floor = ratio.peer in FLOORS
    middle, *spread = (1 / speed if is_floor else speed for speed in (ratio.speed, *(ratio.spread or ())))
    shown = _number(middle) + (" times its time" if is_floor else "")
    return f"{shown} ({_number(min(spread))}–{_number(max(spread))})" if spread else shown  # noqa: RUF001


def _number(value: float) -> str:
    return f"{value:,.{0 if isinstance(value, int) or value >= 100 else 1 if value >= 10 else 2}f}"


def _time(seconds: float) -> str:
    scale, unit = next(((scale, unit) for scale, unit in ((1, "s"), (1e-3, "ms")) if seconds >= scale), (1e-6, "µs"))
    return f"{_number(seconds / scale)} {unit}"


def _headlines(results: dict[str, Any]) -> str:
    speeds = {r["work"]: r["speed"] for r in results["gpu"]["ratios"] if r["peer"] == "stock"}
    lines = ["| times as fast as the stock step | `attach` | with `cuda_graphs=True` |", "|---|--:|--:|"]
    for work, shown in _GPU_HEADLINES.items():
        lines.append(f"| {shown} | {speeds[f'{work}: attach']:.1f} | {speeds[f'{work}: graphs']:.1f} |")
    return "\n".join(lines)


def _gpu(results: dict[str, Any]) -> str:
    """Gives each job one row, with the better of its two stock runs, and each other contender a row of its own."""
    jobs: dict[str, dict[str, dict[str, float]]] = {}
    for figure in results["gpu"]["figures"]:
        job, _, contender = figure["work"].rpartition(": ")
        jobs.setdefault(job, {}).setdefault(contender, {})[figure["what"]] = figure["value"]
    lines = [f"| | steps | {' | '.join(_GPU_FIGURES)} |", "|---|" + "--:|" * (1 + len(_GPU_FIGURES))]
    for job, runs in jobs.items():
        baselines = [runs.pop(name) for name in ("stock", "nocudnn") if name in runs]
        stock = {what: min(run[what] for run in baselines) for what in baselines[0]}
        rows = {job: [stock, *(runs.pop(name) for name in ("attach", "graphs") if name in runs)]}
        for name, shown in (rows | {f"the same, `{name}`": [run] for name, run in runs.items()}).items():
            cells = (", ".join(_number(run[what]) for run in shown) for what in _GPU_FIGURES)
            lines.append(f"| {name} | {stock['steps']} | {' | '.join(cells)} |")
    return "\n".join(lines)


def _machines(results: dict[str, Any]) -> str:
    runs: dict[str, list[str]] = {}
    for name, run in results.items():
        host, packages = run["machine"], ", ".join(map(" ".join, run["versions"].items()))
        where = f"one {host['gpu']}" if host["gpu"] else f"{host['cores']} cores of an {host['cpu']}, no GPU"
        commit = f"; commit {run['commit']}" if "commit" in run else ""
        runs.setdefault(f"{where}; {packages}{commit}", []).append(name)
    return "\n".join(f"- {where}" + (f": {', '.join(names)}" if len(runs) > 1 else "") for where, names in runs.items())


def with_tables(page: str) -> str:
    results = json.loads(RESULTS.read_text("utf-8"))

    def table(marked: re.Match[str]) -> str:
        if make := {"headlines": _headlines, "machines": _machines, "gpu": _gpu}.get(name := marked[1]):
            text = make(results)
        else:
            run = results[name]
            text = tables((Ratio(**row) for row in run["ratios"]), (Figure(**row) for row in run["figures"]))
        return f"<!-- {name} -->\n{text}\n<!-- end -->"

    return re.sub(r"(?s)<!-- (\w+) -->.*?<!-- end -->", table, page)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(with_tables(path.read_text("utf-8")), "utf-8")
