import argparse
import os
import platform
import tempfile
from importlib import metadata
from pathlib import Path

from benchmarks import join, online, serve, stream

BENCHMARKS = {
    "join": join.against_polars,
    "join-scale": join.at_ten_times,
    "online": online.against_feast,
    "serve": serve.against_feast,
    "stream": stream.against_feast,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(BENCHMARKS)}; all by default")
    names = parser.parse_args().names or list(BENCHMARKS)
    if unknown := set(names) - set(BENCHMARKS):
        parser.error(f"no such benchmark: {', '.join(unknown)}")
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("duckdb", "numba", "polars", "feast"))
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}, {versions}")
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            BENCHMARKS[name](Path(folder))
