# What the scripts share. Two variables steer them:
#
#   GOLDSHARD_BUILD_DIR   where to build (build/ in the checkout)
#   CMAKE_ARGS            more options for cmake, such as -DGOLDSHARD_WERROR=ON
#
# shellcheck shell=bash
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
build_dir=${GOLDSHARD_BUILD_DIR:-$root/build}
jobs=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)}

fail() {
  echo "${0##*/}: $*" >&2
  exit 1
}

# Installs those of the given Debian packages that are missing, and says which. PACKAGE:COMMAND
# counts as present if the command is there, wherever it came from. Does nothing without apt.
install_missing() {
  command -v apt-get >/dev/null || return 0
  local wanted missing=() as_root=()
  for wanted; do
    if [[ $wanted == *:* ]]; then
      command -v "${wanted#*:}" >/dev/null || missing+=("${wanted%:*}")
    elif [[ $(dpkg-query -W -f '${db:Status-Status}' "$wanted" 2>/dev/null) != installed ]]; then
      missing+=("$wanted")
    fi
  done
  ((${#missing[@]})) || return 0

  if ((EUID != 0)); then
    if ! command -v sudo >/dev/null; then
      echo "Packages are missing. As root, run: apt-get install ${missing[*]}" >&2
      exit 2
    fi
    as_root=(sudo)
  fi
  echo "Installing with apt: ${missing[*]}" >&2
  # One broken source in the machine's lists must not stop us; the install says if it matters.
  "${as_root[@]}" apt-get update -qq >&2 || true
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq --no-install-recommends "${missing[@]}" >/dev/null
}

install_build_tools() {
  install_missing "g++:${CXX:-g++}" cmake:cmake ninja-build:ninja \
    libeigen3-dev nlohmann-json3-dev doctest-dev libbenchmark-dev
}

# Installs pyproject.toml's build requirements and the wheel's tools, and sets `wheel_tools` to the
# folder of their programs.
install_wheel_tools() {
  local venv=${GOLDSHARD_BUILD_DIR:-$root/build}-wheel/venv
  wheel_tools=$venv/bin
  install_missing python3-venv python3-dev
  [[ -d $venv ]] || python3 -m venv "$venv"
  "$wheel_tools/python" -c 'import sys, tomllib
print(*tomllib.load(sys.stdin.buffer)["build-system"]["requires"], sep="\n")' \
    <"$root/pyproject.toml" >"$venv/requirements.txt"
  "$wheel_tools/pip" install --quiet --disable-pip-version-check --no-compile \
    -r "$venv/requirements.txt" auditwheel build patchelf >&2
}

# Prints the option for a build that runs on every processor of this one's family.
portable_arch() {
  if [[ $(uname -m) == x86_64 ]]; then echo -DGOLDSHARD_ARCH=x86-64; else echo -DGOLDSHARD_ARCH=; fi
}

# Configures $build_dir with the given options, after those in CMAKE_ARGS.
configure() {
  local options
  read -ra options <<<"${CMAKE_ARGS:-}"
  if [[ ! -f $build_dir/CMakeCache.txt ]] && command -v ninja >/dev/null; then
    options+=(-G Ninja)
  fi
  cmake -S "$root" -B "$build_dir" --log-level=WARNING "${options[@]}" "$@" >/dev/null
}

# Builds the given targets, or all. Progress goes to stderr, which leaves stdout to the program.
build() {
  cmake --build "$build_dir" --parallel "$jobs" --target "${@:-all}" >&2
}

# Runs a command whose programs use a sanitizer. Older runtimes crash at start-up where the kernel
# randomizes addresses widely.
run_sanitized() {
  local unrandomized=(setarch --addr-no-randomize)
  "${unrandomized[@]}" true 2>/dev/null || unrandomized=()
  "${unrandomized[@]}" "$@"
}

# Fails unless the text $1 has the notices of Eigen and nlohmann/json, and each further phrase.
check_notices() {
  local phrase
  for phrase in "Mozilla Public" gitlab.com/libeigen/eigen nlohmann.me \
    "Permission is hereby granted" "${@:2}"; do
    [[ $1 == *"$phrase"* ]] || fail "the licence notices lack \"$phrase\""
  done
}
