"""Time small calls on the CPU and a GPU, to calibrate the size thresholds of device="auto"."""

from collections.abc import Callable
from functools import partial
from statistics import median
from timeit import repeat

from bench.data import SyntheticSource
from gpuforest import RandomForestClassifier
from gpuforest._runtime.threads import resolve_thread_count

FIT_SIZES = [(1, 1_000), (1, 10_000), (1, 100_000), (10, 1_000), (10, 3_000), (10, 10_000)]
FIT_SIZES += [(100, n_rows) for n_rows in (100, 300, 1_000, 3_000, 10_000)]
PREDICT_SIZES = [(100, n_rows) for n_rows in (1, 10, 30, 100, 300, 1_000)]
PREDICT_SIZES += [(10, n_rows) for n_rows in (300, 1_000, 3_000, 10_000)]
DEVICES_AND_N_JOBS = [("cuda", None), ("cpu", 4), ("cpu", None)]


def time_in_milliseconds(call: Callable[[], object]) -> str:
    return f"{1000 * median(repeat(call, number=1, repeat=12)[1:]):.3g}"


def main() -> None:
    data = SyntheticSource(rows=100_000).load(seed=0, scale=1.0)
    print(f"| call | trees | rows | GPU, ms | 4 threads | {resolve_thread_count(None)} threads |")
    for name, sizes in (("fit", FIT_SIZES), ("predict", PREDICT_SIZES)):
        for n_trees, n_rows in sizes:
            times = []
            for device, n_jobs in DEVICES_AND_N_JOBS:
                model = RandomForestClassifier(
                    n_trees, random_state=0, device=device, n_jobs=n_jobs
                )
                call = partial(model.fit, data.X[:n_rows], data.y[:n_rows])
                if name == "predict":
                    model.fit(data.X[:20_000], data.y[:20_000])
                    call = partial(model.predict, data.X_test[:n_rows])
                times.append(time_in_milliseconds(call))
            print(f"| {name} | {n_trees} | {n_rows} |", " | ".join(times), "|", flush=True)


if __name__ == "__main__":
    main()
