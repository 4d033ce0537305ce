"""Times every feature on the CPU, from 64x64 to 8K and from one image to 10,000.

    python -m benchmarks.sweep                  # all the parts: about five minutes on two cores
    python -m benchmarks.sweep results photos --frame 1080p,8k

Run it from the checkout, on Linux. Each part prints a Markdown table. In brackets, after each
time, is its baseline: the time of the unavoidable library calls alone.
"""

import sys
import tempfile
import time
from pathlib import Path

from benchmarks.result_files import create_parser, report_rows
from benchmarks.sweep import arrays, files, inputs, processes
from benchmarks.sweep.table import Options
from saledge.benchmarking.sweep import parse_frame

PARTS = {
    "start": processes.measure_startup,
    "frames": arrays.measure_preparation,
    "results": arrays.measure_results,
    "calls": arrays.measure_calls,
    "photos": files.measure_photos,
    "videos": files.measure_videos,
    "many": processes.measure_image_counts,
}


def main() -> None:
    parser = create_parser(__doc__, model=None)
    parser.add_argument("--model", action="append", help="repeatable; every bundled one by default")
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--frame", default="64x64,640x480,1080p,8k", help="frame sizes")
    parser.add_argument("--count", default="1,100,10000", help="numbers of images, for `many`")
    parser.add_argument("--largest", default="16320x12240", help="a photo's size, for `start`")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - PARTS.keys():
        parser.error(f"PART must be one of {', '.join(PARTS)}, got {unknown.pop()!r}")
    sizes = [parse_frame(text) for text in arguments.frame.split(",")]
    counts = [int(text) for text in arguments.count.split(",")]
    largest, models = parse_frame(arguments.largest), arguments.model or inputs.list_models()
    for name in arguments.parts or PARTS:
        started = time.perf_counter()
        with tempfile.TemporaryDirectory() as work:
            rows = PARTS[name](Options(sizes, counts, largest, Path(work), models))
        report_rows(f"sweep_{name}", "all", rows, arguments.save)
        print(f"{name} took {time.perf_counter() - started:.0f} s", file=sys.stderr)


if __name__ == "__main__":
    main()
