#!/usr/bin/env bash
# Runs the GPU tests from a folder that `cargo xtask gpu-bundle` made.
# usage: run.sh [tests] [memcheck] [synccheck] [racecheck]    (default: all four)
set -uo pipefail
cd "$(dirname "$0")"

sanitize() {
  compute-sanitizer --tool "$1" --error-exitcode 1 --report-api-errors no \
    ./conformance --ignored --skip large --skip ranks:: "${@:2}"
}

# Racecheck is a hundred times slower, so it takes one short test of each kernel.
short=(tour::cuda routing::cuda:: dispatch::cuda:: argmax::cuda conv::cuda:: gates_and_norms::cuda::
  reductions::default_path attention::cuda::random attention::cuda_portable::random
  delta_rule::cuda::random losses::cuda::their expert_variants::cuda::gradients
  quantized_on_gpus::cuda::the_layer)

[ $# -gt 0 ] || set -- tests memcheck synccheck racecheck
status=0
for step in "$@"; do
  echo "== $step"
  case $step in
  tests) ./conformance --ignored cuda ;;
  racecheck) sanitize racecheck "${short[@]}" ;;
  *) sanitize "$step" cuda ;;
  esac || status=1
done
exit $status
