#!/usr/bin/env bash
# build/setup.sh [VENV [MORE PIP ARGUMENTS...]]
#
# Installs this checkout into a venv (.venv by default) that uses the system's own TensorRT and
# OpenCV: on JetPack 6.1 or later, on JetPack 7, or in one of NVIDIA's containers. It needs no sudo,
# and writes only to the venv. PYTHON and CUDA_HOME choose another interpreter or toolkit.
set -euo pipefail
checkout=$(realpath "$(dirname "$0")/..")
venv=${1:-.venv}
python=${PYTHON:-python3}
cuda=${CUDA_HOME:-/usr/local/cuda}

fail() {
  echo "error: $*" >&2
  exit 1
}
# Importing TensorRT needs the driver, which is absent while a container is being built.
has() { "$python" -c "import importlib.util, sys; sys.exit(not importlib.util.find_spec('$1'))"; }
older_than() { "$python" -c "import sys; sys.exit(sys.version_info >= ($1))"; }

older_than 3,10 && fail "saledge needs Python 3.10, which comes with JetPack 6"
has ensurepip || fail "Python cannot make a venv: sudo apt install python3-venv"
has tensorrt || fail "$python has no TensorRT: sudo apt install nvidia-jetpack"
if [[ -e $cuda/lib64/libnvrtc.so.13 ]]; then
  cupy=cupy-cuda13x
elif [[ -e $cuda/lib64/libnvrtc.so.12 ]]; then
  cupy=cupy-cuda12x
else
  fail "$cuda holds neither CUDA 12 nor 13: sudo apt install nvidia-jetpack"
fi

# Not the cuda12 or cuda13 extra: off Jetson, that requires CuPy 14 and a second copy of the toolkit.
requirements=("$checkout" "$cupy>=13")
has cv2 || requirements+=(opencv-python-headless) # There is none to hide, as in some containers.
# An OpenCV that was built for NumPy 1 does not import under NumPy 2.
if older_than 3,11 || "$python" -c 'import cv2, numpy; assert numpy.__version__ < "2"' 2>/dev/null; then
  requirements+=("numpy<2" "$cupy<14")
fi

"$python" -m venv --system-site-packages "$venv"
# Ubuntu 22.04's pip predates this package's metadata format.
"$venv/bin/python" -m pip install --quiet --upgrade pip
"$venv/bin/python" -m pip install --quiet "${requirements[@]}" "${@:2}"
echo "Installed. Next: source $venv/bin/activate && saledge doctor && saledge build"
