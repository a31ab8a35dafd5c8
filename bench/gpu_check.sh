#!/usr/bin/env bash
# Tests and times the kernels on a real GPU, from a clean checkout, in under 8 minutes.
# A step that fails or times out does not stop the others.
# Arguments select the steps: headline, parity, benchmark, sanitizer, crossover, peers and sklearn.
set -uo pipefail
cd "$(dirname "$0")/.." || exit
out=${OUT:-bench/out}
python=${PYTHON:-python3}
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
export PATH=$PATH:/usr/local/cuda/bin
mkdir -p "$out"
: >"$out/summary.txt"
: >"$out/h100.jsonl"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export CUPY_CACHE_DIR=${CUPY_CACHE_DIR:-$scratch/cupy}
budget=465
selected=${*:-headline parity benchmark sanitizer crossover peers sklearn}
cores=$(env -u OMP_NUM_THREADS nproc)
workers=$((cores > 3 ? cores - 2 : 1))
workers=$((workers < 14 ? workers : 14)) # each creates a CUDA context

# run_step NAME RESERVE COMMAND...: times out when RESERVE seconds of the budget remain.
run_step() {
    local name=$1 limit=$((budget - $2 - SECONDS)) start=$SECONDS
    shift 2
    timeout --kill-after=2 "$((limit > 0 ? limit : 1))" "$@" >"$out/$name.log" 2>&1
    local status=$? outcome=passed lines=12
    case $status in
    0) [[ $name == parity-* ]] && lines=1 ;;
    124 | 137) outcome="timed out" ;;
    *) outcome="FAILED ($status)" ;;
    esac
    tail -n $lines "$out/$name.log" | cut -c 1-200
    echo "$name: $outcome after $((SECONDS - start)) s" | tee -a "$out/summary.txt"
}

# The ignored files import polars, which GPU images lack.
tests=("$python" -m pytest --hardware -p bench.gpu_tests -p no:cacheprovider -v -rfE --tb=short
    --continue-on-collection-errors --ignore tests/test_plot.py
    --ignore tests/data/test_records.py --ignore tests/data/test_text_columns.py)
bench=("$python" -m bench --device cuda)
h100=("${bench[@]}" --h100 --append --out "$out/h100.jsonl")
small=("${bench[@]}" --quick --only-ours --scale 0.02 --trees 2 --seconds 0
    '^(calls|calls-regression|isolation-calls|weights-extra|classes-100)/'
    '^(forest-200k|forest-regression|input-(missing|categories|sparse|device))/(fit|predict)$')
sanitizer=(compute-sanitizer --error-exitcode 1 --print-limit 20 --report-api-errors no --tool)

headline='^h100-(depth-16|unlimited|regression)/'
[[ $selected == *headline* ]] && run_step headline 405 "${h100[@]}" --only-ours --kernels "$headline"
if [[ $selected == *parity* ]]; then
    # Compilation dominates the test time, so the tests run in parallel processes.
    mkdir "$scratch/claims"
    run_step devices 265 "$python" -m gpuforest &
    for worker in $(seq $workers); do
        run_step "parity-$worker" 265 "${tests[@]}" --claims "$scratch/claims" \
            --basetemp "$scratch/files-$worker" &
    done
    wait
fi
[[ $selected == *benchmark* ]] && run_step benchmark 135 "${h100[@]}" --only-ours --kernels
if [[ $selected == *sanitizer* ]]; then
    for tool in memcheck racecheck; do
        run_step $tool 85 "${sanitizer[@]}" $tool "${small[@]}" --out "$scratch/$tool.jsonl" &
        # The small benchmark launches only one of the traversal kernels.
        run_step $tool-traversal 85 "${sanitizer[@]}" $tool "${tests[@]}" \
            tests/backends/test_traverse.py::test_each_traversal_kernel_matches_reference &
    done
    wait
fi
[[ $selected == *crossover* ]] && run_step crossover 65 "$python" -m bench.crossover
if [[ $selected == *peers* ]]; then
    peers=gpuforest-cpu
    for peer in nvforest mojolearn cuml; do
        "$python" -c "import $peer" 2>/dev/null && peers+=,$peer
    done
    run_step peers 35 "${h100[@]}" --peers $peers --kernels '^h100-depth-16/'
fi
[[ $selected == *sklearn* ]] &&
    run_step sklearn 5 "${h100[@]}" --peers sklearn --kernels h100-unlimited/fit
[[ -s $out/h100.jsonl ]] && run_step report 0 "${h100[@]}" --report

cat "$out/summary.txt"
! grep -qv ': passed' "$out/summary.txt"
