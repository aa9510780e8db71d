#!/usr/bin/env bash
# Runs the CUDA case list and the decoder's operators under compute-sanitizer, split over processes, and fails unless
# every part is clean.
#
#   tests/sanitize.sh memcheck|racecheck|synccheck|initcheck [pytest arguments]
#
# Every case runs with the planner's choice, and every compiled kernel on the tile-edge cases.
# PYTHON, SHARDS and LOGS name the interpreter, the number of processes and the folder for their output.
set -euo pipefail
cd "$(dirname "$0")/.."

tool=${1:?usage: tests/sanitize.sh TOOL [pytest arguments]}
shift
shards=${SHARDS:-$(nproc)}
logs=${LOGS:-target/sanitize}
mkdir -p "$logs"

pids=()
for ((shard = 0; shard < shards; shard++)); do
  compute-sanitizer --tool "$tool" --error-exitcode 99 --print-limit 10 \
    "${PYTHON:-python3}" -u -m pytest -q -p no:cacheprovider --tb=short --in-process --shard "$shard/$shards" \
    -m "cuda and ep" tests/ops/test_cases.py::test_forced_at_tile_edges tests/ops/test_cases.py::test_planned \
    tests/ops/test_sessions.py::test_chained_nodes tests/faults/test_{layout,numerics,shapes}.py \
    tests/decoder/test_{attention,operators,fusion}.py "$@" >"$logs/$tool-$shard.log" 2>&1 &
  pids+=($!)
done

status=0
for shard in "${!pids[@]}"; do
  log=$logs/$tool-$shard.log
  # A run that skipped its tests, or that the tool never attached to, proves nothing.
  if wait "${pids[shard]}" && grep -q ' passed' "$log" && ! grep -q ' skipped' "$log" && grep -q 'SUMMARY: 0 ' "$log"; then
    echo "$tool $shard: $(tail -n 2 "$log" | tr '\n' ' ')"
  else
    ((status++ == 0)) && head -n 40 "$log" || true
    echo "$tool $shard: FAILED, see $log: $(tail -n 2 "$log" | tr '\n' ' ')"
  fi
done
((status == 0))
