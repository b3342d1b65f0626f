"""Runs the benchmarks: `python -m benchmarks [NAME ...] [--quick]`.

Each runs in a fresh process, so that none inherits another's threads or memory. Its tables are
printed and written to `benchmarks/results/NAME.md`, and those of speeds are drawn in `NAME.png`.
"""

from __future__ import annotations

import argparse
import ast
import contextlib
import dataclasses
import importlib
import importlib.metadata
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import selection
from benchmarks.harness import Table
from benchmarks.plot import draw

FOLDER = Path(__file__).parent
NOT_BENCHMARKS = ("__main__", "harness", "soak")
PACKAGES = "mprunner numpy torch gymnasium mujoco ale-py stable-baselines3 torchrl envpool onnxruntime"


def discover() -> list[str]:
    """The modules here that define `run`. None is imported, since each may need packages of its own."""
    return [
        path.stem
        for path in sorted(FOLDER.glob("*.py"))
        if path.stem not in NOT_BENCHMARKS
        and any(isinstance(node, ast.FunctionDef) and node.name == "run" for node in ast.parse(path.read_bytes()).body)
    ]


def describe_machine() -> str:
    import psutil

    from mprunner.workers.system import available_cores

    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    cpu = next((line.split(":", 1)[1].strip() for line in lines if line.startswith("model name")), platform.machine())
    versions = [f"Python {platform.python_version()}"]
    for package in PACKAGES.split():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{package} {importlib.metadata.version(package)}")
    memory = psutil.virtual_memory().total / 2**30
    return f"{cpu}, {available_cores()} cores, {memory:.0f} GiB, {platform.system()}. {', '.join(versions)}."


def run_in_subprocess(name: str, quick: bool) -> list[Table] | None:
    """The benchmark's tables, or None if it failed. Whatever it prints goes to stderr."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "tables.json")
        command = [sys.executable, "-m", "benchmarks", name, "--tables", str(file), *["--quick"] * quick]
        if subprocess.run(command, cwd=FOLDER.parent, stdout=sys.stderr).returncode != 0:
            return None
        return [Table(**table) for table in json.loads(file.read_text())]


def parse(known: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(known)}; by default all")
    parser.add_argument("--quick", action="store_true", help="only show that it works; the figures mean nothing")
    parser.add_argument("--out", type=Path, default=FOLDER / "results", metavar="FOLDER", help="where results go")
    for kind, benchmark in selection.KINDS.items():
        parser.add_argument(f"--{kind}", metavar="A,B", help=f"only these {kind} of {benchmark}")
    parser.add_argument("--tables", type=Path, help=argparse.SUPPRESS)  # given to the subprocess
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in known]:
        parser.error(f"NAME: expected any of {', '.join(known)}, found {', '.join(unknown)}")
    return args


def main() -> None:
    known = discover()
    args = parse(known)
    if args.tables:
        tables = importlib.import_module(f"benchmarks.{args.names[0]}").run(args.quick)
        args.tables.write_text(json.dumps([dataclasses.asdict(table) for table in tables]))
        return
    os.environ.update({selection.variable(kind): vars(args)[kind] for kind in selection.KINDS if vars(args)[kind]})
    args.out.mkdir(parents=True, exist_ok=True)
    machine, failed = describe_machine() + " A quick run: the figures mean nothing." * args.quick, []
    print(machine, flush=True)
    for name in args.names or known:
        began = time.perf_counter()
        if (tables := run_in_subprocess(name, args.quick)) is None:
            failed.append(name)
            continue
        text = "\n\n".join(table.markdown() for table in tables)
        print(f"\n## {name} ({time.perf_counter() - began:.0f} s)\n\n{text}", flush=True)
        (args.out / f"{name}.md").write_text(f"## {name}\n\n{machine}\n\n{text}\n", encoding="utf-8")
        (args.out / f"{name}.json").write_text(json.dumps([dataclasses.asdict(table) for table in tables]))
        draw(tables, args.out / f"{name}.png")
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
