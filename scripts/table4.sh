#!/usr/bin/env bash
# Table 4: the threshold gamma.
set -euo pipefail
usage="usage: $0 DATA OUT [options of sas sweep] [key=value ...]"
data_root=${1:?$usage}
output_directory=${2:?$usage}
shift 2
exec sas sweep table4 --data "$data_root" --out "$output_directory" "$@"
