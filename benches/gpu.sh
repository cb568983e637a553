#!/bin/bash
# All that needs an NVIDIA GPU: the checks, compute-sanitizer, and the table of times beside the peers.
# usage: benches/gpu.sh SHARED [check|sanitize|time]...
# SHARED holds corpus/ and peers/. UOPC names the binary. python3 needs numpy, safetensors, torch and tinygrad.
set -uo pipefail
shared=$1
shift
uopc=${UOPC:-uopc}
kernels=$(dirname "$0")/../tests/cuda/kernels
corpus=$shared/corpus
models=(resnet18 minilm gpt2_prefill gpt2_decode)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

for model in "${models[@]}"; do
  python3 "$shared/peers/stand_in_data.py" "$corpus/models/$model.json" "$work/$model.safetensors" &
done
wait
mapfile -t fixed < <(grep -L '^var ' "$kernels"/*.uop "$kernels"/../large/*.uop)

# Sets `program` to the arguments that name a benchmark or a model, with its data.
name_program() {
  program=("$corpus/bench/gpu/$1.json")
  [[ -f $work/$1.safetensors ]] && program=("$corpus/models/$1.json" --data "$work/$1.safetensors")
  [[ $1 == gpt2_decode ]] && program+=(--var pos=128)
  [[ $1 == chain1000 ]] && program+=(--no-fuse)
}

# Runs a command beside the others, and then prints the end of what it said.
start() {
  local log
  log=$(mktemp -p "$work")
  {
    "${@:2}" >"$log" 2>&1 || { echo "FAILED" >>"$log"; touch "$work/failed"; }
    echo "$1: $(grep -v '^ok ' "$log" | tail -n 12)"
  } &
}

names=("${models[@]}")
for path in "$corpus"/bench/gpu/*.json; do names+=("$(basename "$path" .json)"); done

check() {
  start conform "$uopc" conform --device cuda
  start edge "$uopc" check --device cuda "$corpus/edge"
  start fusion "$uopc" check --device cuda "$corpus/fusion"
  start onnx "$uopc" check --device cuda "$corpus/onnx"
  for device in cuda cuda:sm_80 cuda:sm_90; do
    start "kinds on $device" "$uopc" check --device "$device" --against cpu "${fixed[@]}"
  done
  for name in "${names[@]}"; do
    name_program "$name"
    start "$name" "$uopc" check --device cuda --against cpu "${program[@]}"
  done
  wait
}

sanitize() {
  for tool in memcheck racecheck; do
    local under=(compute-sanitizer --tool "$tool" --error-exitcode 1 "$uopc" check)
    start "$tool, edge" "${under[@]}" --device cuda "$corpus/edge"
    for device in cuda cuda:sm_80; do
      start "$tool, kinds on $device" "${under[@]}" --device "$device" --against cpu "${fixed[@]}"
    done
  done
  wait
}

# The value of a field in the lines of JSON about a name.
field() {
  grep "\"$2\"" "$work/$1" | grep -o "\"$3\": *[0-9.]*" | grep -o '[0-9.]*$' || echo -
}

table() {
  for name in "${names[@]}"; do
    name_program "$name"
    echo "\"$name\" $("$uopc" bench --device cuda --json "${program[@]}")"
  done >"$work/uopc"
  for suite in gpu models; do
    python3 "$shared/peers/time_torch.py" $suite >>"$work/eager"
    COMPILE=1 python3 "$shared/peers/time_torch.py" $suite >>"$work/compiled"
    DEV=CUDA python3 "$shared/peers/time_tinygrad.py" $suite >>"$work/tinygrad"
  done
  echo "| µs | uopc | its host time | PyTorch | PyTorch, compiled | tinygrad |"
  for name in "${names[@]}"; do
    printf '| %s | %s | %s |' "$name" "$(field uopc "$name" replay_us)" "$(field uopc "$name" submit_us)"
    for peer in eager compiled tinygrad; do printf ' %s |' "$(field $peer "$name" replay_us)"; done
    echo
  done
}

(($#)) || set -- check sanitize time
for part in "$@"; do
  case $part in
    check | sanitize) $part ;;
    time) table ;;
    *) echo "unknown part $part" >&2 && exit 2 ;;
  esac
done
[[ ! -e $work/failed ]]
