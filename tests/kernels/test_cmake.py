import shutil
import subprocess
from pathlib import Path

import pytest


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
@pytest.mark.parametrize("output", ["build", "build/kernels", "."])
def test_tracked_directories_are_rejected_as_output(tmp_path, output):
    shutil.copy(Path(__file__).resolve().parents[2] / "CMakeLists.txt", tmp_path)
    process = subprocess.run(["cmake", "-B", output], cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode != 0
    assert "cannot be the build directory" in " ".join(process.stderr.split())
