#include "backends/mpi/session.hpp"

#include <csignal>
#include <cstdlib>
#include <string>

#include "backends/mpi/check.hpp"
#include "backends/patience.hpp"

namespace goldshard::mpi {
namespace {

bool lost = false;  // Of the process, as MPI itself is.

bool is_finalized() {
  int finalized = 0;
  MPI_Finalized(&finalized);
  return finalized != 0;
}

// MPI_Finalize waits for every process. One that fails must not: by just leaving, it makes the
// launcher end the job. The others then wait at a barrier, since Open MPI 4's mpirun can hang if it
// has to end a process that is inside MPI_Finalize.
void finalize(int exit_status, void* /*argument*/) {
  if (exit_status != 0 || lost || is_finalized()) return;
  MPI_Request barrier = MPI_REQUEST_NULL;
  MPI_Ibarrier(MPI_COMM_WORLD, &barrier);
  int passed = 0;
  for (const Patience patience; passed == 0; patience.pause()) {
    if (MPI_Test(&barrier, &passed, MPI_STATUS_IGNORE) != MPI_SUCCESS) return;
  }
  MPI_Finalize();
}

// Writing to a dead peer's socket would kill this process too, which might then get the blame.
void survive_broken_pipes() {
  struct sigaction current = {};
  sigaction(SIGPIPE, nullptr, &current);
  if (current.sa_handler == SIG_DFL) std::signal(SIGPIPE, SIG_IGN);
}

void start() {
  if (is_finalized()) throw InputError("the mpi backend cannot be used after MPI_Finalize");
  int started = 0;
  MPI_Initialized(&started);
  if (started == 0) {
    int level = 0;
    check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &level), "MPI_Init_thread");
    on_exit(finalize, nullptr);
    survive_broken_pipes();
  }
  int level = 0;
  int is_main = 0;
  MPI_Query_thread(&level);
  MPI_Is_thread_main(&is_main);
  if (is_main == 0 && level < MPI_THREAD_SERIALIZED) {
    throw InputError(
        "the mpi backend must be used on the thread that started MPI, unless the program starts it "
        "with MPI_THREAD_SERIALIZED or above");
  }
}

}  // namespace

MPI_Comm open_world(int size) {
  start();
  if (lost) throw CommError("an earlier run lost a process, so MPI cannot be used again");
  int processes = 0;
  check(MPI_Comm_size(MPI_COMM_WORLD, &processes), "MPI_Comm_size");
  if (processes != size) {
    throw InputError("the mpi backend runs one process for each of " + std::to_string(size) +
                     " ranks, but this job has " + std::to_string(processes) +
                     "; start it with mpirun -n " + std::to_string(size));
  }
  MPI_Comm comm = MPI_COMM_NULL;
  check(MPI_Comm_dup(MPI_COMM_WORLD, &comm), "MPI_Comm_dup");
  check(MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
  return comm;
}

void mark_lost() {
  lost = true;
}

}  // namespace goldshard::mpi
