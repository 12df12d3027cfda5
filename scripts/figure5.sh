#!/usr/bin/env bash
# Figure 5: saliency before and after the shield, in each run's report.html.
set -euo pipefail
usage="usage: $0 DATA OUT [options of sas sweep] [key=value ...]"
data_root=${1:?$usage}
output_directory=${2:?$usage}
shift 2
exec sas sweep figure5 --data "$data_root" --out "$output_directory" "$@"
