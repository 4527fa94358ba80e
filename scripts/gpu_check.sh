#!/usr/bin/env bash
# Builds jaxfold and checks it on this machine's GPU without a network: the self-check, the tests, compute-sanitizer
# and the benchmarks. The time limits of the steps add up to under 10 minutes.
#
#   scripts/gpu_check.sh --download WHEELS   beforehand, on a machine with a network and the same Python version
#   scripts/gpu_check.sh [WHEELS]            without WHEELS, the requirements must already be installed
#
# Needs Linux, g++, CMake, the CUDA 13 toolkit, and $PYTHON (default python3) with a jax that sees the GPU.
# That environment is not changed. Logs go to $OUT (default gpu-check).
set -euo pipefail
python=${PYTHON:-python3}
requirements=(scikit-build-core numba numba-cuda "cuda-bindings>=13,<14" pytest pytest-xdist)
if [[ ${1:-} == --download ]]; then
  exec "$python" -m pip download --dest "${2:?name a folder for the wheels}" "${requirements[@]}"
fi
links=()
[[ $# == 0 ]] || links=(--find-links "$(realpath "$1")")
logs=$(realpath -m "${OUT:-gpu-check}")
checkout=$(realpath "$(dirname "$0")/..")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$logs"
export JAXFOLD_CACHE_DIR=$work/kernels XLA_PYTHON_CLIENT_PREALLOCATE=false
unset JAX_PLATFORMS
failed=()

# Runs a command under the name $1 for at most $2 seconds.
step() {
  printf '\n== %s (at %d s)\n' "$1" "$SECONDS"
  timeout "$2" "${@:3}" 2>&1 | tee "$logs/$1.log" || failed+=("$1")
}

stop_on_failure() {
  [[ ${#failed[@]} == 0 ]] || { echo "failed or out of time: ${failed[*]}" >&2 && exit 1; }
}

# The new environment sees the packages of the given one.
"$python" -m venv "$work/env"
"$python" -c 'import site; print(f"import site; [site.addsitedir(d) for d in {site.getsitepackages()}]")' \
  >"$("$work/env/bin/python" -c 'import site; print(site.getsitepackages()[0])')/parent.pth"
python=$work/env/bin/python
step install 30 "$python" -m pip install --quiet --no-index "${links[@]}" "${requirements[@]}"
step build 60 "$python" -m pip install --quiet --no-index --no-build-isolation --no-deps --ignore-installed "$checkout"
stop_on_failure

# Away from the checkout, the built package is the one that is imported.
cp -r "$checkout"/{tests,benchmarks,pyproject.toml} "$work"
cd "$work"
step device 15 "$python" -c 'import jax; print(jax.devices("cuda"))'
stop_on_failure
step self-check 45 "$python" -m jaxfold
step tests 150 "$python" -m pytest -q -n 8 --backend cuda \
  tests/test_{cuda_kernels,cuda_tensor_cores,cases,fold,reduce,accumulate,segment,scatter,operations,nn,gradients}.py
for tool in memcheck racecheck; do
  step "$tool" 30 compute-sanitizer --tool "$tool" --error-exitcode 1 --kernel-name kne=kernel "$python" -m jaxfold
done
step benchmarks 225 "$python" -m benchmarks
stop_on_failure
echo "passed in $SECONDS s"
