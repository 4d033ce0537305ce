"""Rewrite the tables of docs/benchmarks.md, and its plot, from benchmarks/results/.

    python -m benchmarks.publish

The text between `<!-- results: NAME -->` and `<!-- end -->` is generated from NAME.json.
"""

import re
from collections import defaultdict
from pathlib import Path

from benchmarks.result_files import format_markdown, read_rows, read_runs
from saledge.evaluation.figures import create_figure

PAGE_PATH = Path(__file__).parent.parent / "docs" / "benchmarks.md"
PLOT_PATH = PAGE_PATH.parent / "images" / "frontier.png"
TABLE_PATTERN = re.compile(r"<!-- results: (\w+) -->\n.*?<!-- end -->", re.DOTALL)
PLOT_DATASET = "ECSSD"
LATENCY_COLUMN = "640\N{MULTIPLICATION SIGN}480, ms"


def render_page(page: str) -> str:
    return TABLE_PATTERN.sub(lambda match: render_table(match[1]), page)


def render_table(table: str) -> str:
    """The marked block of `table`: its rows, then its commands, grouped by hardware."""
    runs = read_runs(table)
    if not runs:
        raise SystemExit(f"the page marks the table {table!r}, but results/{table}.json is missing")
    commands = defaultdict(dict)
    for run in runs.values():
        if run["command"]:  # Published figures have none.
            commands[run["hardware"]][f"`{run['command']}`"] = None
    sources = [f"On {hardware}: {'; '.join(names)}." for hardware, names in commands.items()]
    parts = [f"<!-- results: {table} -->", format_markdown(read_rows(table)), *sources]
    return "\n\n".join([*parts, "<!-- end -->"])


def plot_frontier(path: Path) -> None:
    """S-measure against latency, for each model, precision and size that has both."""
    latencies = {
        (row["Model"], row["Precision"], row["Size"]): row[LATENCY_COLUMN]
        for row in read_rows("rembg_frames")
    }
    series = defaultdict(list)
    for row in read_rows("accuracy_by_size"):
        latency = latencies.get((row["Model"], row["Precision"], row["Size"]))
        if latency and row["Dataset"] == PLOT_DATASET:
            series[f"{row['Model']}, {row['Precision']}"].append((latency, row["S"], row["Size"]))
    published = {
        row["Model"]: row["S"]
        for row in read_runs("accuracy")["published"]["rows"]
        if row["Dataset"] == PLOT_DATASET
    }
    rembg_latency = min(ms for (model, *_), ms in latencies.items() if model == "rembg")
    with create_figure(path, 8, 4.6) as figure:
        axes = figure.subplots()
        for label, points in series.items():
            times, scores, _ = zip(*points, strict=True)
            axes.plot(times, scores, "o-", label=f"{label}, by size: both measured")
            for *point, size in points:
                axes.annotate(size, point, (5, -11), textcoords="offset points", fontsize=9)
        label = "rembg, U2-NetP: time measured, S published"
        axes.plot(rembg_latency, published["U2-NetP, published"], "ks", mfc="none", label=label)
        label = "U2-Net: S published, not timed"
        axes.axhline(published["U2-Net, published"], color="grey", linestyle="--", label=label)
        axes.legend(loc="lower right")
        axes.set(xscale="log", xlim=(1, 3 * rembg_latency), ylabel=f"S-measure on {PLOT_DATASET}")
        axes.set_xlabel("ms from a 640x480 frame to its map, on the CPU")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.grid(alpha=0.3)


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(PAGE_PATH.read_text(encoding="utf-8")), encoding="utf-8")
    plot_frontier(PLOT_PATH)
