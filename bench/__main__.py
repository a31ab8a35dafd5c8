"""Benchmark gpuforest against the other installed forest libraries."""

import argparse
import json
import platform
import re
import shlex
import subprocess
import sys
from dataclasses import replace
from importlib import metadata
from itertools import product
from pathlib import Path
from typing import Any, TextIO

from bench import grid, libraries, measure, report
from bench.data import find_csv_files
from gpuforest._runtime import cuda_runtime
from gpuforest._runtime.threads import resolve_thread_count

PACKAGES = re.compile(
    r"gpuforest|numpy|numba|scipy|pandas|scikit.learn.*|cupy.*|cuml.*|coniferest|shap|xgboost.*|quantile.forest"
)


def parse_options(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    add = parser.add_argument
    add("filters", nargs="*", help="regular expressions; run each matching workload/call")
    add("--quick", action="store_true", help=f"the smaller workloads, {grid.QUICK_TREES} trees")
    add("--h100", action="store_true", help="the workloads that are sized for a large GPU")
    add("--data", type=Path, help="directory of CSV files with a 'target' column")
    add("--strings", choices=["codes", "raw"], default="codes", help="raw: one-hot for peers")
    add("--accuracy", type=int, metavar="SEEDS", help="mean test scores on --data, not times")
    add("--device", default="cpu", help="cpu, cuda or cuda:N")
    add("--peers", help=f"subset of {','.join(peer.name for peer in libraries.PEERS)}; or none")
    add("--only-ours", action="store_const", const="none", dest="peers", help="--peers none")
    add("--kernels", action="store_true", help="also time each CUDA kernel, in a separate call")
    add("--seed", type=int, default=0)
    add("--threads", type=int, default=resolve_thread_count(None))
    add("--trees", type=int, help="n_estimators, unless the workload sets it")
    add("--scale", type=float, default=1.0, help="multiplier for all row counts")
    add("--seconds", type=float, default=0.2, help="minimum total time per call")
    add("--out", type=Path, default=Path("bench/out/results.jsonl"))
    add("--append", action="store_true", help="append to --out")
    add("--list", action="store_true", help="print the workload/call names and exit")
    add("--report", action="store_true", help="only write the table and the chart for --out")
    options = parser.parse_intermixed_args(arguments)
    if options.accuracy and not options.data:
        parser.error("--accuracy requires --data")
    if not re.fullmatch(r"cpu|cuda(:\d+)?", options.device):
        parser.error(f"--device must be cpu, cuda or cuda:N, got {options.device!r}")
    if options.device != "cpu" and (
        reason := cuda_runtime.get_unavailable_reason(int(options.device[5:] or 0))
    ):
        parser.error(f"--device {options.device} is unavailable. {reason}")
    if options.kernels and options.device == "cpu":
        parser.error("--kernels requires --device cuda")
    options.libraries = [libraries.make_gpuforest_library(options.device)]
    installed = {
        peer.name: peer
        for peer in libraries.PEERS
        if peer.is_installed and (options.device != "cpu" or not peer.is_gpu_peer)
    }
    names = options.peers or ("sklearn" if options.accuracy else ",".join(installed))
    for name in names.split(",") if names != "none" else ():
        if name not in installed:
            parser.error(f"--peers contains {name!r}; installed peers: {', '.join(installed)}")
        options.libraries.append(installed[name])
    return options


def select_workloads(options: argparse.Namespace) -> list[grid.Workload]:
    workloads = grid.H100 if options.h100 else grid.QUICK if options.quick else grid.FULL
    if options.data:
        files = find_csv_files(options.data, options.strings == "raw")
        workloads = grid.make_csv_workloads(
            files, ("accuracy",) if options.accuracy else ("fit", "predict")
        )
    pattern = re.compile("|".join(options.filters))
    filtered = [
        replace(
            workload,
            calls=tuple(c for c in workload.calls if pattern.search(f"{workload.name}/{c}")),
        )
        for workload in workloads
        if options.device != "cpu" or getattr(workload.data, "input_format", None) != "device"
    ]
    return [workload for workload in filtered if workload.calls]


def collect_setup_info(options: argparse.Namespace, arguments: list[str]) -> dict[str, Any]:
    cpu_info = Path("/proc/cpuinfo")
    cpu_names = (
        re.findall(r"model name\s*: (.*)", cpu_info.read_text()) if cpu_info.exists() else []
    )
    git = subprocess.run(
        "git describe --always --dirty", shell=True, cwd=Path(__file__).parent, capture_output=True
    )
    versions = {
        f"{p.name} {p.version}" for p in metadata.distributions() if PACKAGES.fullmatch(p.name)
    }
    setup = {
        "command": shlex.join(["python", "-m", "bench", *arguments]),
        "commit": git.stdout.decode().strip() or "unknown",
        "cpu": f"{cpu_names[0] if cpu_names else platform.processor()}, {options.threads} threads",
        "versions": ", ".join([f"Python {platform.python_version()}", *sorted(versions)]),
    }
    if options.device != "cpu":
        gpu = cuda_runtime.import_cupy().cuda.runtime.getDeviceProperties(
            int(options.device[5:] or 0)
        )
        setup["gpu"] = gpu["name"].decode()
    return setup


def run_workloads(
    options: argparse.Namespace, workloads: list[grid.Workload], file: TextIO
) -> bool:
    """Write JSON lines to `file`; return whether all gpuforest calls succeeded."""
    n_trees = options.trees or (grid.QUICK_TREES if options.quick else 100)
    succeeded, loaded, data = True, None, None
    if not options.accuracy:
        print(report.format_line(report.HEADER))
    seeds = range(options.seed, options.seed + (options.accuracy or 1))
    for workload, seed in product(workloads, seeds):
        if loaded != (workload.data, seed):
            data = None  # free the previous dataset before loading the next
            loaded, data = (workload.data, seed), workload.data.load(seed, options.scale)
        settings = measure.Settings(
            seed, options.threads, n_trees, options.seconds, options.kernels
        )
        results = []
        for library in options.libraries:
            common_fields = {
                "workload": workload.name,
                "side": library.name,
                "device": library.device,
            }
            common_fields |= {
                "seed": seed,
                "shape": data.X.shape,
                "test_rows": data.X_test.shape[0],
            }
            for result in measure.run_workload(workload, data, library, settings):
                results.append(common_fields | result)
                print(json.dumps(results[-1]), file=file, flush=True)
                succeeded &= library.name != libraries.GPUFOREST_NAME or "error" not in result
        for row in report.group_rows(results):
            print(report.format_line(row.format_cells()), flush=True)
        if options.accuracy:
            scores = (f"{r['side']} {r.get('error') or format(r['score'], '.4f')}" for r in results)
            print(workload.name, f"seed {seed}", *scores, sep=", ", flush=True)
    return succeeded


def main(arguments: list[str]) -> int:
    options = parse_options(arguments)
    succeeded = True
    if not options.report:
        workloads = select_workloads(options)
        if not workloads:
            sys.exit("No workload matches the filters. --list prints the names.")
        if options.list:
            print(
                *(f"{workload.name}/{call}" for workload in workloads for call in workload.calls),
                sep="\n",
            )
            return 0
        options.out.parent.mkdir(parents=True, exist_ok=True)
        with options.out.open("a" if options.append else "w") as file:
            print(json.dumps(collect_setup_info(options, arguments)), file=file, flush=True)
            succeeded = run_workloads(options, workloads, file)
    print(f"\n{report.write_report(options.out)}\n\nWrote {options.out.with_suffix('.md')}")
    return 0 if succeeded else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
