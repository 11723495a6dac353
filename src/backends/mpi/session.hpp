#pragma once

#include <mpi.h>

#include <goldshard/comm/backend.hpp>

namespace goldshard::mpi {

/// A private copy of MPI_COMM_WORLD that returns its errors, so that neither our messages nor our
/// error handler touch a host program's. Starts MPI unless the host has, and then also ends it,
/// when all processes exit, whatever their status.
[[nodiscard]] MPI_Comm open_world(const WorldOptions& options);

/// Notes that this process has left a world.
void close_world();

/// Notes that some process is out of reach, so that nothing may wait for all of them any more.
void mark_lost();

}  // namespace goldshard::mpi
