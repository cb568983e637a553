# Devices nv and metal on their models: the edge cases, and a part of the conformance suite or with --full all of it.
for device in nv:model metal:model; do
  filters=(variable/ bf16x3/)
  ((FULL == 0)) || filters=("")
  for filter in "${filters[@]}"; do
    uopc conform --device "$device" "$filter" | awk '{ print; last = $0 } END { exit last !~ / 0 unsupported$/ }'
  done
  [[ ! -d $UOPC_CORPUS ]] || uopc check --device "$device" "$UOPC_CORPUS/edge" | grep -v '^ok '
done
