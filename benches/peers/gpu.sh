#!/usr/bin/env bash
# Times moeloom and its peers on one GPU, printing a JSON line for each case.
#
# usage: gpu.sh download    fetch the peers' wheels (Python 3.12, torch 2.11, CUDA 13)
#        gpu.sh [PART...]   run, with no network: moeloom vllm torch sonic (default: all)
#
# It runs from the folder that `cargo xtask peers` makes. SonicMoE compiles for four minutes.
set -euo pipefail
cd "$(dirname "$0")"

five=(qwen3.5-35b=2048,512,256,8 qwen3-30b=2048,768,128,8 olmoe=2048,1024,64,8
  granite-1b=1024,512,32,8 fine-7b=1536,256,128,8)
six=("${five[@]}" mixtral=4096,14336,8,2)
untuned=(2880,2880,32,4 2048,1408,64,6 2048,512,512,10 5120,1856,16,4)

wheel() {
  python3 -m pip download -q --no-deps --only-binary=:all: --python-version 3.12 \
    --implementation cp --platform=manylinux_2_{24,27,28,35}_x86_64 -d "$@"
}

# Only the parts of the two large wheels that the benchmarks load are kept.
download() {
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  mkdir -p vllm sonic
  wheel "$scratch" vllm==0.20.2 nvidia-cutlass-dsl-libs-base==4.4.2
  wheel sonic sonic-moe==0.1.2.post1 quack-kernels==0.3.11 apache-tvm-ffi==0.1.16 \
    torch-c-dlpack-ext==0.1.5
  unzip -q "$scratch"/vllm*.whl vllm/_moe_C.abi3.so 'vllm/model_executor/layers/fused_moe/*' \
    -d "$scratch/vllm"
  unzip -q "$scratch"/nvidia*.whl -d "$scratch/sonic"
  tar cf vllm/site.tar.gz -z -C "$scratch/vllm" .
  tar cf sonic/site.tar.xz -J -C "$scratch/sonic" .
}

install() {
  site=$(mktemp -d)
  tar xf "$1"/site.tar.* -C "$site"
  export VLLM_DIR=$site/vllm PYTHONPATH=$site:$site/nvidia_cutlass_dsl/python_packages
}

# usage: bench "OPTIONS" SHAPE...
bench() {
  local options=$1
  shift
  # shellcheck disable=SC2086
  ./moeloom bench --device cuda --json $options $(printf -- '--shape %s ' "${@%=*}")
}

time_moeloom() {
  bench "moe-train --tokens 2048,16384" "${six[@]}"
  bench "moe-train" "${untuned[@]}"
  for variant in --skewed "--dtype f16" --portable; do bench "moe-train $variant" "${five[@]}"; done
  bench "moe-infer --tokens 1,8,64,512,4096" "${six[@]}" "${untuned[@]}"
  bench "moe-infer --tokens 512,4096 --skewed" "${five[@]}"
  bench "route dispatch combine dispatch-backward combine-backward" "${five[0]}"
}

time_vllm() {
  install vllm
  python3 gpu_infer.py --peers vllm --tokens 1 8 64 512 4096 --shapes "${six[@]}" "${untuned[@]}"
  python3 gpu_infer.py --peers vllm --tokens 512 4096 --skewed --shapes "${five[@]}"
}

time_torch() {
  python3 gpu_infer.py --peers torch --tokens 512 4096 --shapes "${six[@]}" "${untuned[@]}"
  python3 gpu_train.py --peers torch --tokens 2048 16384 --shapes "${six[@]}"
  python3 gpu_train.py --peers torch --tokens 16384 --shapes "${untuned[@]}"
  python3 gpu_train.py --peers torch --tokens 16384 --skewed --shapes "${five[@]}"
  python3 gpu_train.py --peers compiled --tokens 16384 --shapes "${five[@]}"
}

time_sonic() {
  install sonic
  python3 -m pip install -q --no-index --no-deps --no-compile --target "$site" sonic/*.whl
  python3 gpu_train.py --peers sonic --tokens 16384 --shapes "${six[@]}"
}

[ $# -gt 0 ] || set -- moeloom vllm torch sonic
for part in "$@"; do
  case $part in
  download) download ;;
  moeloom | vllm | torch | sonic) "time_$part" ;;
  *) echo "unknown part: $part" >&2 && exit 2 ;;
  esac
done
