from pathlib import Path

import pytest
from packaging.requirements import Requirement

tomllib = pytest.importorskip("tomllib")

PYPROJECT = Path(__file__).parents[2] / "pyproject.toml"
EXTRAS = tomllib.loads(PYPROJECT.read_text("utf-8"))["project"]["optional-dependencies"]


@pytest.mark.parametrize(
    ("extra", "kernel_release", "python_version", "expected_versions", "has_toolkit"),
    [
        ("cuda12", "6.8.0-generic", "3.10", ["14.0"], True),
        ("cuda13", "6.8.0-generic", "3.14", ["14.0"], True),
        ("cuda12", "5.15.148-tegra", "3.10", ["13.6"], False),
        ("cuda13", "6.8.12-tegra", "3.12", ["13.6", "14.0"], False),
    ],
)
def test_cupy_13_is_allowed_only_with_jetpacks_toolkit(
    extra, kernel_release, python_version, expected_versions, has_toolkit
):
    environment = {"platform_release": kernel_release, "python_version": python_version}
    requirements = [
        requirement
        for requirement in map(Requirement, EXTRAS[extra])
        if requirement.marker is None or requirement.marker.evaluate(environment)
    ]
    specifiers = [each.specifier for each in requirements if each.name.startswith("cupy")]
    versions = [v for v in ("13.6", "14.0") if all(v in specifier for specifier in specifiers)]
    assert specifiers and versions == expected_versions
    assert any("nvrtc" in each.name for each in requirements) == has_toolkit
