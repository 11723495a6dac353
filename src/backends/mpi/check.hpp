#pragma once

#include <mpi.h>

#include <array>
#include <string>

#include <goldshard/core/error.hpp>

namespace goldshard::mpi {

inline void check(int status, const char* call) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> reason{};
  int length = 0;
  MPI_Error_string(status, reason.data(), &length);
  throw CommError(std::string(call) + " failed: " + std::string(reason.data(), length));
}

}  // namespace goldshard::mpi
