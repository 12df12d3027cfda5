#!/usr/bin/env bash
# Figure 3: domain generalization.
set -euo pipefail
usage="usage: $0 DATA OUT [options of sas sweep] [key=value ...]"
data_root=${1:?$usage}
output_directory=${2:?$usage}
shift 2
exec sas sweep figure3_domain_generalisation --data "$data_root" --out "$output_directory" "$@"
