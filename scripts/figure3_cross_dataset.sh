#!/usr/bin/env bash
# Figure 3: cross-dataset transfer.
set -euo pipefail
usage="usage: $0 DATA OUT [options of sas sweep] [key=value ...]"
data_root=${1:?$usage}
output_directory=${2:?$usage}
shift 2
exec sas sweep figure3_cross_dataset --data "$data_root" --out "$output_directory" "$@"
