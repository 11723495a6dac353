#!/usr/bin/env bash
# nccl_version.sh CMAKE [OPTIONS...]: which headers the NCCL plug-in is built against.
source "$(dirname "$0")/common.sh"
root=$(cd "$(dirname "$0")/../.." && pwd)
cmake=("$@")

touch "$scratch/library.so"
cat >"$scratch/CMakeLists.txt" <<END
cmake_minimum_required(VERSION 3.22)
project(probe CXX)
add_library(Threads::Threads INTERFACE IMPORTED)
set(GOLDSHARD_MPI OFF)
foreach(library NCCL CUDART)
  set(\${library}_INCLUDE_DIR "$scratch")
  set(\${library}_LIBRARY "$scratch/library.so")
endforeach()
include("$root/cmake/options.cmake")
add_subdirectory("$root/src/backends" backends)
if(TARGET goldshard_nccl)
  message("The plug-in is built")
endif()
END

# says WORDS NCCL_MAJOR NCCL_MINOR CUDART_VERSION
says() {
  local said
  printf '#define NCCL_MAJOR %s\n#define NCCL_MINOR %s\n' "$2" "$3" >"$scratch/nccl.h"
  echo "#define CUDART_VERSION  $4" >"$scratch/cuda_runtime_api.h"
  said=$("${cmake[@]}" -S "$scratch" -B "$scratch/build" 2>&1 | tr -s ' \n' ' ')
  [[ $said == *"$1"* ]] || fail "with ${*:2}, expected \"$1\" in: $said"
}

says "not built: it needs NCCL 2.14 and CUDA 11 or later, but found NCCL 2.13" 2 13 12000
says "but found NCCL 2.9" 2 9 12000
says "and CUDA 10 in" 2 14 10020
says "The plug-in is built" 2 14 11000
says "The plug-in is built" 3 0 13000
