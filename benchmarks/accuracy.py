"""A model's accuracy on labelled datasets, as `saledge eval` scores it.

python -m benchmarks.accuracy ECSSD DUTS-TE [--model M] [--precision int8]
python -m benchmarks.accuracy ECSSD --all-sizes
"""

from pathlib import Path

import saledge
from benchmarks.result_files import Row, create_parser, get_model_name, report_rows, round_value
from saledge.core.model_file import open_model
from saledge.evaluation.scoring import find_model_samples, score_detector
from saledge.media.datasets import select_evenly


def score_model(model: str, precision: str, size: int, dataset: Path, limit: int | None) -> Row:
    with saledge.load(model, backend="cpu", precision=precision, size=size, threads=1) as detector:
        samples = select_evenly(find_model_samples(detector.info, dataset), limit)
        summary = score_detector(detector, samples).summary()
    return {
        "Model": get_model_name(model),
        "Precision": precision,
        "Size": size,
        "Dataset": dataset.resolve().name,
        "S": round_value(summary["s_measure"], 3),
        "MAE": round_value(summary["mae"], 3),
        "max F": round_value(summary["max_f"], 3),
    }


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("datasets", type=Path, nargs="+")
    parser.add_argument("--precision", default="fp32", choices=["fp32", "int8"])
    parser.add_argument("--all-sizes", action="store_true", help="not only the default size")
    parser.add_argument("--limit", type=int, help="score only this many images, evenly spaced")
    arguments = parser.parse_args()
    model, precision, info = arguments.model, arguments.precision, open_model(arguments.model).info
    sizes = sorted(info.sizes) if arguments.all_sizes else [info.default_size]
    for dataset in arguments.datasets:
        rows = [score_model(model, precision, size, dataset, arguments.limit) for size in sizes]
        key = f"{get_model_name(model)} {precision} {dataset.resolve().name}"
        report_rows("accuracy", key, [rows[sizes.index(info.default_size)]], arguments.save)
        if arguments.all_sizes:
            report_rows("accuracy_by_size", key, rows, arguments.save)


if __name__ == "__main__":
    main()
