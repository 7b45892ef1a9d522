"""Timing and reporting."""

import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

from featurectl import FeatureStore


def timed(work, *args, **kwargs):
    start = time.perf_counter()
    result = work(*args, **kwargs)
    return time.perf_counter() - start, result


def alternating(rounds, **works):
    """The median seconds of each. They take turns, so that all see the same weather on a shared machine."""
    taken = [[timed(work)[0] for work in works.values()] for _ in range(rounds)]
    return dict(zip(works, map(median, zip(*taken, strict=True)), strict=True))


def in_new_process(work, *args):
    """The result, and the process's peak resident bytes."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_with_peak, work, *args).result()


def _with_peak(work, *args):
    result = work(*args)
    status = Path("/proc/self/status")
    if status.exists():  # On Linux, ru_maxrss starts from the parent's.
        [line] = [line for line in status.read_text().splitlines() if line.startswith("VmHWM")]
        return result, int(line.split()[1]) * 1024
    return result, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def new_store(folder, definitions, settings=""):
    folder.mkdir(parents=True)
    (folder / "features.feat").write_text(definitions)
    (folder / "featurectl.toml").write_text(settings)
    store = FeatureStore(folder)
    store.apply()
    return store


def verdict(figure, target, at_most=False):
    met = figure <= target if at_most else figure >= target
    return f"target {'<=' if at_most else '>='} {target:g}: {'met' if met else 'MISSED'}"
