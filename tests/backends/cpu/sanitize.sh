#!/usr/bin/env bash
# Runs the CPU backend's tests under AddressSanitizer and UBSan. Needs GCC, CMake and nanobind.
# Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/../../.."
python=${PYTHON:-$PWD/.venv/bin/python}
build=${BUILD:-$PWD/build/sanitize}

cmake -S . -B "$build" -DTANDEM_SANITIZE=ON -DPython_EXECUTABLE="$python" >/dev/null
cmake --build "$build" --parallel "$(getconf _NPROCESSORS_ONLN)" >/dev/null
rm -rf "$build/tandem"
cp -r src/tandem "$build"
cp "$build"/_native*.so "$build/tandem/backends/cpu"

# -S keeps an editable install's import hook from serving the ordinary build instead.
PYTHONPATH=$build:$("$python" -c "import site; print(site.getsitepackages()[0])") \
  LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS=detect_leaks=0 \
  "$python" -S -c "
import sys, pytest
from tandem.backends.cpu.device import native
assert native.SANITIZED
sys.exit(pytest.main(['--capture=sys', 'tests/backends/cpu', *sys.argv[1:]]))" "$@"
