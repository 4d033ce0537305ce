#!/usr/bin/env bash
# A wheel built from the sdist, and an install from a git URL, each run `saledge predict` outside
# the checkout, offline, with no PyTorch. Both are made from the last commit. Needs `build`.
set -euo pipefail
checkout=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
# Outside the checkout, pyenv no longer reads .python-version, so resolve the interpreter here.
python=$(cd "$checkout" && python -c 'import sys; print(sys.executable)')
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH

git clone --quiet "$checkout" clone
"$python" -m build --outdir dist clone >build.log 2>&1 || { cat build.log; exit 1; }
rm -rf clone
"$python" -m venv venv

# With this on its path, Python fails on any use of the network.
mkdir offline
cat >offline/sitecustomize.py <<'PYTHON'
import sys


def refuse(event, _):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"):
        raise SystemExit(f"used the network: {event}")


sys.addaudithook(refuse)
PYTHON

check() {
    local package
    package=$(venv/bin/python -c "import saledge; print(saledge.__path__[0])")
    rm -rf out
    PYTHONPATH=offline venv/bin/saledge predict "$package/samples" -o out --output cutout
    PYTHONPATH=offline venv/bin/saledge predict "$package/samples" -o out/int8 --precision int8
    venv/bin/saledge --help >/dev/null
    venv/bin/python - <<'PYTHON'
import sys
from importlib.util import find_spec

import cv2

from saledge.core.bundled import get_bundled_directory

assert find_spec("torch") is None
for name, pattern in {"kernels": "*.cu", "build": "*.toml", "calibration": "*.json"}.items():
    folder = get_bundled_directory(name)
    assert folder.is_relative_to(sys.prefix) and any(folder.rglob(pattern)), folder
alpha = cv2.imread("out/astronaut.png", cv2.IMREAD_UNCHANGED)[:, :, 3]
assert 0.1 < (alpha > 127).mean() < 0.9
PYTHON
    echo "$1: saledge predict works"
}

venv/bin/pip install --quiet dist/*.whl
check "the wheel"
venv/bin/pip uninstall --quiet --yes saledge
venv/bin/pip install --quiet "git+file://$checkout"
check "the git URL"
