#!/usr/bin/env bash
# Runs the GPU tests from a folder that `cargo xtask gpu-bundle` made.
# usage: run.sh [tests] [memcheck] [racecheck] [synccheck]    (default: all four)
set -uo pipefail
cd "$(dirname "$0")"
[ $# -gt 0 ] || set -- tests memcheck racecheck synccheck
status=0
for step in "$@"; do
  echo "== $step"
  if [ "$step" = tests ]; then
    ./conformance --ignored --quiet cuda
  else
    compute-sanitizer --tool "$step" --error-exitcode 1 --report-api-errors no \
      ./conformance --ignored --quiet --skip large cuda
  fi || status=1
done
exit $status
