"""The sweep calls the commands' internal functions, so a change to them can break it."""

import re
import sys

import pytest

from benchmarks.sweep.__main__ import main


@pytest.mark.parametrize(("part", "row"), [("frames", "`uyvy`"), ("photos", "`cutout`")])
def test_a_part_prints_each_time_with_its_baseline(monkeypatch, capsys, part, row):
    monkeypatch.setattr(sys, "argv", ["sweep", part, "--frame", "64x48"])
    main()
    assert re.search(rf"^\| {row} \| [\d.,]+ \([\d.,]+\) \|$", capsys.readouterr().out, re.M)
