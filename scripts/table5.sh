#!/usr/bin/env bash
# Table 5: selective optimization, with training times.
set -euo pipefail
usage="usage: $0 DATA OUT [options of sas sweep] [key=value ...]"
data_root=${1:?$usage}
output_directory=${2:?$usage}
shift 2
exec sas sweep table5 --data "$data_root" --out "$output_directory" "$@"
