#!/usr/bin/env bash
# Runs the self-check and a part of the tests on Linux aarch64 under qemu-user, from an x86-64 Debian machine.
#
#   apt-get install qemu-user g++-aarch64-linux-gnu mmdebstrap; pip install uv
#   scripts/aarch64_check.sh [pytest's arguments, in place of the usual tests]
#
# The emulated system is kept in build/aarch64, or in $WORK. The emulator shows that the code is right, but not how fast
# it is, and it keeps the host's stronger ordering of memory.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(realpath -m "${WORK:-build/aarch64}")
root=$work/root
packages=$root/usr/local/lib/python3.11/dist-packages
tests=(@tests/platform.txt -k 'not huge_pages') # qemu drops the request for those.
(($#)) && tests=("$@")

if [[ ! -d $root ]]; then
  mkdir -p "$work"
  mmdebstrap --quiet --variant=extract --architectures=arm64 --include=python3.11,libstdc++6 bookworm "$root"
fi

# LLVM reads a processor's features from this file, for which qemu before 8.2 shows the host's.
mkdir -p "$root/proc"
for ((core = 0; core < $(nproc); core++)); do
  printf '%s\t: %s\n' processor "$core" \
    Features "fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp asimdrdm lrcpc dcpop asimddp" \
    "CPU implementer" 0x41 "CPU architecture" 8 "CPU variant" 0x4 "CPU part" 0xd0c "CPU revision" 1
  echo
done >"$root/proc/cpuinfo"

# Python takes this script for its own executable, so the processes that tests start are emulated too.
cat >"$work/python" <<END
#!/bin/sh
PYTHONHOME="$root/usr" exec qemu-aarch64 -cpu neoverse-n1 -L "$root" -0 "\$0" "$root/usr/bin/python3.11" "\$@"
END
chmod +x "$work/python"

rm -rf "$work/dist"
CXX=aarch64-linux-gnu-g++ _PYTHON_HOST_PLATFORM=linux-aarch64 uv build --quiet --wheel --out-dir "$work/dist"
uv pip install --quiet --target "$packages" --python-version 3.11 --python-platform aarch64-manylinux_2_36 \
  --reinstall-package jaxfold "$work"/dist/*.whl flatbuffers pytest pytest-xdist

unset PYTHONPATH PYTHONDONTWRITEBYTECODE
export JAX_PLATFORMS=cpu PYTHONSAFEPATH=1 # So that the installed package is tested, and not the checkout.
"$work/python" -m jaxfold
"$work/python" -m pytest -n "$(nproc)" "${tests[@]}"
