#!/usr/bin/env bash
# Cross-compiles the CPU backend for 64-bit Arm and runs its tests under qemu-user.
# Needs Debian 12 with qemu-user and g++-aarch64-linux-gnu, CMake, and nanobind in a Python 3.11.
# Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/../../.."
python=${PYTHON:-$PWD/.venv/bin/python}
build=${BUILD:-$PWD/build/arm}
root=$build/root

# An Arm Python, unpacked beside the build. Nothing is installed on the system.
if [ ! -d "$build/site" ]; then
  mkdir -p "$build/lists/partial"
  apt=(apt-get -qq -oAPT::Architecture=arm64 -oAPT::Architectures=arm64
    -oDir::State::Lists="$build/lists" -oDir::Cache::pkgcache= -oDir::Cache::srcpkgcache=)
  "${apt[@]}" update
  (cd "$build" && "${apt[@]}" download python3.11-minimal libpython3.11-{minimal,stdlib,dev} \
    libc6 libstdc++6 libgcc-s1 zlib1g libexpat1 libffi8 libssl3 libbz2-1.0 liblzma5 libuuid1)
  for package in "$build"/*.deb; do dpkg -x "$package" "$root"; done
  "$python" -m pip install --quiet --target "$build/site" --only-binary :all: \
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
    numpy ml_dtypes gguf msgspec pytest
fi

cmake -S . -B "$build/cmake" -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_CXX_FLAGS="-idirafter $root/usr/include" \
  -DPython_EXECUTABLE="$python" -DPython_INCLUDE_DIR="$root/usr/include/python3.11" >/dev/null
cmake --build "$build/cmake" --parallel "$(getconf _NPROCESSORS_ONLN)" >/dev/null
rm -rf "$build/site/tandem"
cp -r src/tandem "$build/site"
cp "$build"/cmake/_native*.so "$build/site/tandem/backends/cpu/_native.so"

# The emulator's own threads and memory would confuse the two tests that read /proc, and the
# three ignored files need torch.
PYTHONHOME=$root/usr PYTHONPATH=$build/site qemu-aarch64 -cpu neoverse-n1 -L "$root" \
  "$root/usr/bin/python3.11" -S -m pytest tests/backends/cpu \
  --ignore=tests/backends/cpu/test_{families,packing,runner}.py \
  -k "not sleeps_when_idle and not memory_is_taken" "$@"
