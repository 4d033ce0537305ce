import shutil
import sys

import cv2
import numpy as np
import pytest

from benchmarks import accuracy, publish, result_files


@pytest.fixture
def results_directory(tmp_path, monkeypatch):
    directory = shutil.copytree(result_files.RESULTS_DIRECTORY, tmp_path / "results")
    monkeypatch.setattr(result_files, "RESULTS_DIRECTORY", directory)
    return directory


def test_page_matches_the_result_files():
    page = publish.PAGE_PATH.read_text(encoding="utf-8")
    assert page == publish.render_page(page), "run `python -m benchmarks.publish`"
    tables = [path.stem for path in result_files.RESULTS_DIRECTORY.glob("*.json")]
    assert sorted(publish.TABLE_PATTERN.findall(page)) == sorted(tables)


def test_plot_is_drawn_from_the_result_files(tmp_path):
    publish.plot_frontier(tmp_path / "plot.png")
    assert cv2.imread(str(tmp_path / "plot.png")).std() > 0


def test_marker_without_a_result_file_is_an_error():
    with pytest.raises(SystemExit, match=r"absent\.json is missing"):
        publish.render_page("<!-- results: absent -->\n<!-- end -->")


def test_cells_are_formatted_by_column():
    rows = [
        {"S": 0.92, "Empty": None, "Time": [1234.5, 0.126], "Change": [0.01, -0.002, 0.03]},
        {"S": 0.00001, "Time": 161, "Note": "text"},
    ]
    assert result_files.format_markdown(rows).splitlines() == [
        "| S | Time | Change | Note |",
        "| --- | --- | --- | --- |",
        "| 0.92000 | 1,234 (0.13) | +0.010 (-0.002 to +0.030) |  |",
        "| 0.00001 | 161 |  | text |",
    ]


def test_save_replaces_only_the_same_run(results_directory, tmp_path, photo, monkeypatch):
    dataset = tmp_path / "ECSSD"
    for name, pixels in (("images", photo), ("masks", 255 * np.tri(48, 64, dtype=np.uint8))):
        (dataset / name).mkdir(parents=True)
        cv2.imwrite(str(dataset / name / "a.png"), pixels)
    before = result_files.read_runs("accuracy")
    monkeypatch.setattr(sys, "argv", ["accuracy", str(dataset)])
    accuracy.main()
    assert result_files.read_runs("accuracy") == before
    sys.argv.append("--save")
    accuracy.main()
    after = result_files.read_runs("accuracy")
    (key,) = [key for key in after if after[key] != before[key]]
    assert key == "mcsnet-lite fp32 ECSSD"
    assert after[key]["command"].endswith(" ECSSD --save")
    assert after[key]["hardware"] in publish.render_table("accuracy")
