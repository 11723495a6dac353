# shellcheck shell=bash
set -euo pipefail

goldshard=$1
# shellcheck disable=SC2034  # For the scripts that source this.
launch=$(dirname "${BASH_SOURCE[0]}")/launch
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

fail() {
  echo "FAILED: $*" >&2
  exit 1
}

# Prints the lines of a command's JSON that hold digests. There must be some.
digests() {
  "$@" --json | grep -E '"[0-9a-f]{16,}"'
}

# same_digests ARGUMENTS BACKEND [LAUNCHER...]: holds a run on a backend to the same on threads.
same_digests() {
  local arguments expected actual
  read -ra arguments <<<"$1"
  expected=$(digests "$goldshard" "${arguments[@]}")
  actual=$(digests "${@:3}" "$goldshard" "${arguments[@]}" --backend "$2")
  [[ $actual == "$expected" ]] || fail "$1: $2 gave $actual, but threads gave $expected"
  echo "ok: $1 on $2"
}
