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
# The README's rows: the results that they are from, and how they are named there.
_HEADLINES = [
    ("gpu", "LoRA SFT, Llama 1B, 2 x 4: attach", "stock", "LoRA on a Llama of 1B, before passes were merged"),
    ("gpu", "BERT-base on QNLI, batch 256: attach", "stock", "BERT-base, batch 256"),
    ("trainers", "DPO on OpenAssistant", "stock DPOTrainer", "DPO"),
    ("trainers", "embeddings on QNLI", "stock SentenceTransformerTrainer", "training embeddings"),
    ("micro", "pad from lists: QNLI", "DataCollatorWithPadding", "the collator alone"),
    ("micro", "sample an epoch of 1M rows", "LengthGroupedSampler", "the sampler alone"),
]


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
    lines = ["| work | against | times as fast | measured on |", "|---|---|--:|---|"]
    for name, work, peer, shown in _HEADLINES:
        speed = next(r["speed"] for r in results[name]["ratios"] if (r["work"], r["peer"]) == (work, peer))
        device = results[name]["machine"]["gpu"] or "a CPU"
        lines.append(f"| {shown} | {peer} | {speed:.{0 if speed >= 10 else 1}f} | {device} |")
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
        if (name := marked[1]) in results:
            run = results[name]
            text = tables((Ratio(**row) for row in run["ratios"]), (Figure(**row) for row in run["figures"]))
        else:
            text = {"headlines": _headlines, "machines": _machines}[name](results)
        return f"<!-- {name} -->\n{text}\n<!-- end -->"

    return re.sub(r"(?s)<!-- (\w+) -->.*?<!-- end -->", table, page)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(with_tables(path.read_text("utf-8")), "utf-8")
