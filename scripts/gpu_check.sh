#!/usr/bin/env bash
# Builds jaxfold, checks it on this machine's GPU, and writes one report to attach to a bug report.
#
#   scripts/gpu_check.sh                    fetches what is missing: Python packages, and distilgpt2
#   scripts/gpu_check.sh FOLDER             needs no network, and takes those from FOLDER
#   scripts/gpu_check.sh --download FOLDER  fills FOLDER, on a machine with a network and the same Python version
#
# PYTHON  has a jax that sees the GPU; default python3. Its environment is not changed.
# CUDA    12 or 13; by default that of jax's plugin.
# STEPS   chooses among the checks below; by default all, the most telling first. A failure stops no later one.
# OUT     the folder for report.txt; default gpu-check.
#
# Needs Linux, g++ and CMake, and for three of the checks compute-sanitizer, which comes with the CUDA toolkit.
set -euo pipefail
python=${PYTHON:-python3}
checks="self-check programs tests memcheck racecheck synccheck generate benchmarks"
for name in ${STEPS:=$checks}; do
  [[ " $checks " == *" $name "* ]] || { echo "STEPS takes some of: $checks; got $name" >&2 && exit 2; }
done
if [[ -z ${CUDA:-} ]]; then
  "$python" -c 'import jax_cuda12_plugin' 2>/dev/null && CUDA=12 || CUDA=13
fi
tools=(scikit-build-core "numba>=0.68,<0.69" pytest pytest-xdist)
compilers=("numba-cuda[cu$CUDA]>=0.30.4,<0.31")
example=(huggingface_hub safetensors tokenizers tqdm)
model=distilbert/distilgpt2

if [[ ${1:-} == --download ]]; then
  "$python" -m pip download --dest "${2:?name a folder}" "${tools[@]}" "${compilers[@]}" "${example[@]}"
  exec "$python" -c 'import sys, huggingface_hub
for file in "config.json", "model.safetensors", "tokenizer.json":
    huggingface_hub.hf_hub_download(sys.argv[1], file, local_dir=sys.argv[2])' "$model" "$2/model"
fi
offline=()
if [[ $# != 0 ]]; then
  folder=$(realpath -e "$1")
  offline=(--no-index --find-links "$folder")
  model=$folder/model
fi
checkout=$(realpath "$(dirname "$0")/..")
report=$(realpath -m "${OUT:-gpu-check}")/report.txt
work=$(mktemp -d)
outcomes=()
failures=0
mkdir -p "$(dirname "$report")"
echo "jaxfold GPU check, $(date -u '+%F %T UTC')" >"$report"

finish() {
  rm -rf "$work"
  printf '%s\n' '' '== summary' "${outcomes[@]}" | tee -a "$report"
  echo "The report is $report"
}
trap finish EXIT

# Runs a command under the name $1 for at most $2 seconds, and returns whether it passed.
step() {
  local start=$SECONDS status=0 outcome
  printf '\n== %s\n' "$1" | tee -a "$report"
  timeout --kill-after 10 "$2" "${@:3}" 2>&1 </dev/null | tee -a "$report" || status=$?
  case $status in
    0) outcome=passed ;;
    124) outcome="OUT OF TIME" ;;
    127) outcome="NOT RUN, because $3 is not installed," ;;
    *) outcome="FAILED with status $status" ;;
  esac
  outcomes+=("$1: $outcome after $((SECONDS - start)) s")
  echo "${outcomes[-1]}" | tee -a "$report"
  [[ $status == 0 ]] || { failures=$((failures + 1)) && return 1; }
}

check() {
  local pytest=("$python" -m pytest -q --tb=short --backend cuda)
  case $1 in
    self-check) step "$1" 600 "$python" -m jaxfold ;;
    programs) step "$1" 180 "${pytest[@]}" tests/cuda/test_cuda_programs.py ;;
    tests)
      step "$1" 900 "${pytest[@]}" --thorough -n auto --maxprocesses 8 \
        tests/cuda/test_cuda_{numbers,tensor_cores,kernels,idle,names}.py \
        tests/test_cases.py tests/frontend/test_{fold,reduce,accumulate,segment,scatter}.py \
        tests/{lower/test_operations,nn/test_nn,derivatives/test_gradients}.py
      ;;
    memcheck | racecheck | synccheck)
      # In XLA's usual pool, an access past one array lands in the next and looks valid.
      XLA_PYTHON_CLIENT_ALLOCATOR=platform step "$1" 600 compute-sanitizer --tool "$1" --error-exitcode 1 \
        --report-api-errors no --kernel-name kns=jaxfold_ "$python" -m jaxfold
      ;;
    generate) step "$1" 300 "$python" examples/generate.py --check --model "$model" ;;
    benchmarks) step "$1" 1800 "$python" -m benchmarks ;;
  esac
}

export JAXFOLD_CACHE_DIR=$work/kernels XLA_PYTHON_CLIENT_PREALLOCATE=false PYTHONUNBUFFERED=1
unset JAX_PLATFORMS
echo "commit $(git -C "$checkout" describe --always --dirty 2>/dev/null || echo unknown), $(uname -sm)" >>"$report"
step driver 30 nvidia-smi --query-gpu=name,compute_cap,driver_version,memory.total --format=csv || true
step device 60 "$python" -c 'import jax; print(jax.__version__, jax.devices("cuda"))'

# The new environment sees the packages of the given one. NVIDIA's libraries are looked for under the prefixes.
step environment 60 "$python" -m venv "$work/env"
"$python" -c 'import site, sys
print(f"import site; site.PREFIXES.append({sys.prefix!r}); list(map(site.addsitedir, {site.getsitepackages()}))")' \
  >"$("$work/env/bin/python" -c 'import site; print(site.getsitepackages()[0])')/parent.pth"
python=$work/env/bin/python
install=("$python" -m pip install --quiet --disable-pip-version-check)
# Offline, a group may be incomplete and yet do no harm: a system's toolkit can stand in for the compilers' wheels.
step install-tools 300 "${install[@]}" "${offline[@]}" "${tools[@]}" || true
step install-compilers 600 "${install[@]}" "${offline[@]}" "${compilers[@]}" || true
step install-example 300 "${install[@]}" "${offline[@]}" "${example[@]}" || true
step build 180 "${install[@]}" --no-index --no-build-isolation --no-deps --ignore-installed "$checkout"
"$python" -m pip list --format freeze 2>&1 | grep -iE '^(jax|numba|llvmlite|numpy|cuda|nvidia)' >>"$report" || true

# Away from the checkout, the built package is the one that is imported.
cp -r "$checkout"/{tests,benchmarks,examples,pyproject.toml} "$work"
cd "$work"
for name in $STEPS; do check "$name" || true; done
[[ $failures == 0 ]]
