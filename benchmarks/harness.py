"""Time a case in a process of its own.

A case is a function that does its imports and set-up, and returns the function to time. That
function's result is the answer by which contenders are compared. Jobs that share their set-up are
returned as a dictionary of such functions.
"""

import contextlib
import dataclasses
import gc
import importlib
import json
import os
import re
import subprocess
import sys
import time
import timeit
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

MISSED = "**missed**"
_TURNS = 4
_ENOUGH_SECONDS = 3
_TOO_LONG_TO_REPEAT = 5


@dataclasses.dataclass
class Timing:
    seconds: float
    peak_mb: float
    answer: Any

    def error(self, reference: Any, relative: bool = False) -> float:
        difference = np.abs(np.subtract(self.answer, reference))
        return float((difference / np.abs(reference) if relative else difference).max())


def at_least(value: float, bound: float, unit: str = "×") -> str:
    """A cell with a figure beside its target."""
    return _beside(value, f"≥ {bound:g}", unit, value >= bound)


def at_most(value: float, bound: float, unit: str = "×") -> str:
    return _beside(value, f"≤ {bound:g}", unit, value <= bound)


def _beside(value: float, target: str, unit: str, is_met: bool) -> str:
    return f"{show(float(value))}{unit} ({target}{'' if is_met else f', {MISSED}'})"


@dataclasses.dataclass
class Section:
    """One table of the report, and any targets that have no cell of their own in it."""

    title: str
    note: str
    header: Sequence[str]
    rows: list[Sequence[str]] = dataclasses.field(default_factory=list)
    targets: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    chart: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)

    def add(self, *cells: Any) -> None:
        self.rows.append([show(cell) for cell in cells])
        print(" | ".join(self.rows[-1]), flush=True)

    def ratio(self, name: str, value: float) -> None:
        self.targets.append((name, f"{show(value)}×"))
        print(*self.targets[-1], sep=": ", flush=True)

    def at_least(self, name: str, value: float, bound: float, unit: str = "×") -> None:
        self.targets.append((name, at_least(value, bound, unit)))
        print(*self.targets[-1], sep=": ", flush=True)

    def at_most(self, name: str, value: float, bound: float, unit: str = "×") -> None:
        self.targets.append((name, at_most(value, bound, unit)))
        print(*self.targets[-1], sep=": ", flush=True)


def show(cell: Any) -> str:
    if not isinstance(cell, float):
        return "–" if cell is None else str(cell)
    if abs(cell) >= 100:
        return f"{cell:,.0f}"
    return f"{cell:.0e}" if 0 < abs(cell) < 1e-4 else f"{cell:.3g}"


def measure(case: Callable[..., Any], *arguments: Any) -> Timing:
    return compare({"": (case, *arguments)})[""]


def compare(cases: Mapping[Any, Sequence[Any]]) -> dict[Any, Timing]:
    """Time each (case, *arguments) in turns, so that a change in the host's load hits all alike."""
    return compare_jobs(cases)[""]


def compare_jobs(
    cases: Mapping[Any, Sequence[Any]], checkouts: Mapping[Any, str] | None = None
) -> dict[str, dict[Any, Timing]]:
    """`compare` for each job of the cases. `checkouts` has some use another folder's streamcca."""
    with contextlib.ExitStack() as stack:
        processes = {}
        for label, (case, *arguments) in cases.items():
            words = case.__module__, case.__name__, json.dumps(arguments)
            command = [
                sys.executable,
                "-m",
                "benchmarks.harness",
                *words,
                (checkouts or {}).get(label, ""),
            ]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            processes[label] = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
            jobs = json.loads(processes[label].stdout.readline())
        timings: dict[str, dict[Any, Timing]] = {job: dict.fromkeys(cases) for job in jobs}
        for job, found in timings.items():
            while waiting := [label for label in cases if found[label] is None]:
                for label in waiting:
                    print(file=processes[label].stdin, flush=True)
                    result = json.loads(processes[label].stdout.readline())
                    if result.pop("is_last"):
                        found[label] = Timing(**result)
                        if job == jobs[-1]:  # its memory may be needed
                            processes[label].communicate()
                    time.sleep(0.05)  # idle BLAS threads spin for a while
    return timings


def _serve(module: str, case: str, arguments: str, checkout: str) -> None:
    """Name the jobs, then take one turn for each line on standard input."""
    with contextlib.ExitStack() as stack:
        replies = stack.enter_context(open(os.dup(1), "w"))
        os.dup2(2, 1)  # whatever the case prints is not a reply
        warnings.simplefilter("ignore")
        if checkout:
            os.chdir(checkout)
            sys.path.insert(0, os.getcwd())
        made = getattr(importlib.import_module(module), case)(*json.loads(arguments))
        if hasattr(made, "__enter__"):  # a case that starts servers
            made = stack.enter_context(made)
        if "streamcca" in sys.modules:
            load_kernel_early()
        jobs = made if isinstance(made, dict) else {"": made}
        print(json.dumps(list(jobs)), file=replies, flush=True)
        for run in jobs.values():
            for reply in _turns(run):
                print(json.dumps(reply), file=replies, flush=True)


def load_kernel_early() -> None:
    """As after a few sizeable jobs. Small ones never load it, and 0.1 has none."""
    with contextlib.suppress(ImportError):
        from streamcca import config

        config.NUMBA_LOAD_SECONDS = min(config.NUMBA_LOAD_SECONDS, config.MIN_SAVED_SECONDS)


def _turns(run: Callable[[], Any]) -> Iterator[dict[str, Any]]:
    times: list[float] = []
    for turn in range(1, _TURNS + 1):
        if not sys.stdin.readline():
            return
        first, until = len(times), time.perf_counter() + 0.06
        # Back to back, so that the second run finds its memory and caches warm.
        while len(times) - first < 2 or time.perf_counter() < until:
            start = time.perf_counter()
            answer = run()
            times.append(time.perf_counter() - start)
            # Only a peer may go without a second run; the input is then in the cache already.
            if times[0] > _TOO_LONG_TO_REPEAT and "streamcca" not in sys.modules:
                break
        is_last = turn == _TURNS or sum(times[1:] or times) > _ENOUGH_SECONDS
        timing = Timing(min(times), _peak_mb(), np.asarray(answer).tolist())
        yield vars(timing) | {"is_last": is_last}
        if is_last:
            return


def unanswered(jobs: Mapping[str, Callable[[], Any]]) -> dict[str, Callable[[], bool]]:
    """Jobs whose results are not compared."""
    return {name: lambda job=job: job() is None for name, job in jobs.items()}


def best_of(run: Callable[[], Any], repeats: int) -> float:
    """The least of some runs in this process."""
    return min(timeit.repeat(run, "gc.enable()", repeat=repeats, number=1, globals={"gc": gc}))


def _peak_mb() -> float:
    """Linux's high-water mark. `getrusage` would include the parent's from before the exec."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


if __name__ == "__main__":
    _serve(*sys.argv[1:])
