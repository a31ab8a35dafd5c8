"""Render a results file as a Markdown table and a chart."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean, mean, stdev
from typing import Any

from bench.grid import EXTRA, FOREST
from bench.libraries import GPUFOREST_NAME

SCORE_TOLERANCE = (
    0.005  # a speedup is counted only if the score is at most this far below sklearn's
)
Result = dict[str, Any]


@dataclass
class Row:
    """The latest result of each library for one call of one workload."""

    name: str
    by_library: dict[str, Result]

    def get(self, library: str | None, key: str) -> Any:
        return self.by_library.get(library or "", {}).get(key)

    @property
    def group_name(self) -> str:
        """The algorithm and the call. Random forests and extra trees form one group."""
        estimator = re.sub("Classifier|Regressor", "", self.get(GPUFOREST_NAME, "estimator"))
        algorithm = "forests" if estimator in (FOREST, EXTRA) else estimator
        return f"{algorithm} {self.get(GPUFOREST_NAME, 'call')}"

    @property
    def fastest_peer(self) -> str | None:
        peers = [
            library
            for library in self.by_library
            if library != GPUFOREST_NAME and self.get(library, "seconds")
        ]
        return min(peers, key=lambda library: self.get(library, "seconds"), default=None)

    @property
    def ratio(self) -> float | None:
        value, peer_value = (
            self.get(GPUFOREST_NAME, "seconds"),
            self.get(self.fastest_peer, "seconds"),
        )
        return peer_value / value if value and peer_value else None

    @property
    def is_counted(self) -> bool:
        value, peer_value = self.get(GPUFOREST_NAME, "score"), self.get("sklearn", "score")
        return value is None or peer_value is None or value >= peer_value - SCORE_TOLERANCE

    def _format_pair(self, key: str, format_spec: str, unit: float = 1) -> str:
        values = (self.get(library, key) for library in (GPUFOREST_NAME, "sklearn"))
        return " / ".join(
            "-" if value is None else format(value / unit, format_spec) for value in values
        )

    def format_cells(self) -> list[str]:
        notes = [
            f"{library}: {self.get(library, 'error')}"
            for library in self.by_library
            if self.get(library, "error")
        ]
        if self.get(GPUFOREST_NAME, "file_bytes"):
            notes.append(f"file MB {self._format_pair('file_bytes', '.2f', 1e6)}")
        peers = [
            library
            for library in self.by_library
            if library != GPUFOREST_NAME and self.get(library, "seconds")
        ]
        return [
            self.name,
            format_duration(self.get(GPUFOREST_NAME, "seconds")),
            ", ".join(
                f"{library} {format_duration(self.get(library, 'seconds'))}" for library in peers
            ),
            f"{self.ratio:.2f}x{'' if self.is_counted else ' *'}" if self.ratio else "-",
            self._format_pair("score", ".4f"),
            self._format_pair("peak_bytes", ".0f", 1e6),
            " ".join("; ".join(notes).replace("|", "/").split()),
        ]


HEADER = [
    "call",
    GPUFOREST_NAME,
    "peers",
    "ratio to fastest",
    "score / sklearn",
    "peak MB / sklearn",
    "notes",
]
_WIDTHS = [42, 9, 40, 16, 15, 17, 0]


def format_line(columns: list[str]) -> str:
    padded = (cell.ljust(width) for cell, width in zip(columns, _WIDTHS, strict=False))
    return f"| {' | '.join(padded)} |"


def format_duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    unit, size = next(
        (u, s) for u, s in (("s", 1), ("ms", 1e-3), ("us", 1e-6), ("ns", 0)) if seconds >= s
    )
    return f"{seconds / (size or 1e-9):.3g} {unit}"


def group_rows(results: list[Result]) -> list[Row]:
    grouped: dict[str, dict[str, Result]] = defaultdict(dict)
    for result in results:
        if result["call"] != "accuracy":
            grouped[f"{result['workload']}/{result['call']}"][result["side"]] = result
    return [Row(name, by_library) for name, by_library in grouped.items()]


def _format_table(header: list[str], body: list[list[str]]) -> str:
    return "\n".join(map(format_line, [header, ["---"] * len(header), *body])) if body else ""


def _group_by_call(timed_rows: list[Row]) -> dict[str, list[Row]]:
    groups = defaultdict(list)
    for row in timed_rows:
        if row.ratio:
            groups[row.group_name].append(row)
    return dict(sorted(groups.items(), key=lambda item: item[0].split()[0], reverse=True))


def _tabulate_ratios(timed_rows: list[Row]) -> str:
    body = []
    for group_name, group in _group_by_call(timed_rows).items():
        counted = [row.ratio for row in group if row.is_counted]
        average = f"{geometric_mean(counted):.2f}x" if counted else "-"
        worst = min(group, key=lambda row: row.ratio)
        count_text = f"{len(counted)} of {len(group)}"
        body.append([group_name, count_text, f"{worst.ratio:.2f}x {worst.name}", average])
    return _format_table(["call", "counted", "worst ratio, counted or not", "geometric mean"], body)


def _tabulate_accuracy(results: list[Result]) -> str:
    scores: dict[str, dict[str, dict[int, float]]] = defaultdict(lambda: defaultdict(dict))
    for result in results:
        if result["call"] == "accuracy" and "score" in result:
            scores[result["workload"]][result["side"]][result["seed"]] = result["score"]
    body = []
    for name, by_library in scores.items():
        actual, baseline = by_library[GPUFOREST_NAME], by_library["sklearn"]
        differences = [actual[seed] - baseline[seed] for seed in actual.keys() & baseline.keys()]
        error = (
            f" ± {stdev(differences) / len(differences) ** 0.5:.4f}" if len(differences) > 1 else ""
        )
        means = [
            f"{mean(by_seed.values()):.4f}" if by_seed else "-" for by_seed in (actual, baseline)
        ]
        body.append(
            [
                name,
                *means,
                f"{mean(differences):+.4f}{error}" if differences else "-",
                str(len(actual)),
            ]
        )
    return _format_table(
        ["dataset", GPUFOREST_NAME, "sklearn", "difference ± standard error", "seeds"], body
    )


def _tabulate_kernels(timed_rows: list[Row]) -> str:
    """Tabulate each call's time outside kernels, and the kernels that take at least 2% of it."""
    body = []
    for row in timed_rows:
        if not (kernels := row.get(GPUFOREST_NAME, "kernels")):
            continue
        seconds = row.get(GPUFOREST_NAME, "seconds")
        outside = max(0.0, seconds - sum(kernel["seconds"] for kernel in kernels.values()))
        slowest = (
            f"{name} {format_duration(kernel['seconds'])} ({kernel['launches']})"
            for name, kernel in kernels.items()
            if kernel["seconds"] >= seconds / 50
        )
        body.append(
            [row.name, format_duration(seconds), format_duration(outside), ", ".join(slowest)]
        )
    return _format_table(["call", "time", "host, copies and CuPy", "kernels (launches)"], body)


def write_report(file: Path) -> str:
    """Write the table and the chart next to `file`; return the summary tables."""
    records = [json.loads(text) for text in file.read_text().splitlines()]
    results = [record for record in records if "call" in record]
    timed_rows = group_rows(results)
    setups = [
        "\n".join(f"- {key}: {value}" for key, value in record.items())
        for record in records
        if "call" not in record
    ]
    table = _format_table(HEADER, [row.format_cells() for row in timed_rows])
    if not all(row.is_counted for row in timed_rows):
        table += f"\n\n\\* Not counted: the score is over {SCORE_TOLERANCE} below scikit-learn's."
    summary = "\n\n".join(
        filter(
            None,
            [
                _tabulate_ratios(timed_rows),
                _tabulate_accuracy(results),
                _tabulate_kernels(timed_rows),
            ],
        )
    )
    text = "\n\n".join(filter(None, [*setups, table, summary]))
    file.with_suffix(".md").write_text(text + "\n", encoding="utf-8")
    if groups := _group_by_call(timed_rows):
        _save_chart(groups, file.with_suffix(".png"))
    return summary


def _save_chart(groups: dict[str, list[Row]], path: Path) -> None:
    """Plot one row per group, with one point per workload."""
    from matplotlib.figure import Figure

    figure = Figure((8, 1 + 0.19 * len(groups)), layout="constrained")
    axis = figure.subplots()
    for position, group in enumerate(groups.values()):
        ratios = [row.ratio or 1 for row in group]
        colors = [
            "0.7" if not row.is_counted else "tab:blue" if ratio >= 1 else "tab:orange"
            for row, ratio in zip(group, ratios, strict=True)
        ]
        axis.scatter(ratios, [position] * len(group), s=22, c=colors, alpha=0.8, linewidths=0)
    axis.axvline(1, color="black", linewidth=0.8)
    axis.set_yticks(range(len(groups)), list(groups))
    axis.set(xscale="log", ylim=(len(groups), -1), axisbelow=True)
    axis.set_xlabel("speedup over the fastest peer, one point per workload (grey: lower score)")
    axis.xaxis.set_major_formatter("{x:g}x")
    axis.tick_params(labelsize=8)
    axis.grid(color="0.92")
    figure.savefig(path, dpi=110)
