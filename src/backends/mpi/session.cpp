#include "backends/mpi/session.hpp"

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <optional>
#include <string>

#include "backends/mpi/check.hpp"
#include "backends/patience.hpp"

namespace goldshard::mpi {
namespace {

// Of the process, as MPI itself is.
bool lost = false;
int open_worlds = 0;
std::chrono::milliseconds longest_timeout = grace;

bool is_finalized() {
  int finalized = 0;
  MPI_Finalized(&finalized);
  return finalized != 0;
}

int process_count() {
  int processes = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &processes);
  return processes;
}

enum class Next { run, exit };

// MPI_Comm_dup and MPI_Finalize wait for every process, for ever. So all first say which of the two
// they have come for. Returns how many are exiting, or nothing if one does not answer in time.
std::optional<int> roll_call(Next next, std::chrono::milliseconds timeout) {
  static int exiting = 0;  // MPI may write to it even after we have given up.
  exiting = next == Next::exit ? 1 : 0;
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Iallreduce(MPI_IN_PLACE, &exiting, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD, &request);
  int done = 0;
  for (const Patience patience; patience.pause() < timeout;) {
    if (MPI_Test(&request, &done, MPI_STATUS_IGNORE) != MPI_SUCCESS) break;
    if (done != 0) return exiting;
  }
  mark_lost();
  return std::nullopt;
}

// A process that leaves without finalizing makes the launcher end the job, and Open MPI 4's mpirun
// can hang if it has to end one that is inside MPI_Finalize. So it takes two unanimous calls: the
// first may count a process that has since given up.
void finalize() {
  if (is_finalized()) return;
  // Within a run, the others wait for this process and will not come.
  const std::chrono::milliseconds timeout = open_worlds > 0 ? grace : longest_timeout;
  for (int unanimous = 0; !lost && unanimous < 2;) {
    if (roll_call(Next::exit, timeout) == process_count()) ++unanimous;
  }
  if (!lost) MPI_Finalize();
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
    std::atexit(finalize);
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

MPI_Comm open_world(const WorldOptions& options) {
  start();
  if (lost) throw CommError("an earlier run lost a process, so MPI cannot be used again");
  if (process_count() != options.size) {
    const std::string ranks = std::to_string(options.size);
    throw InputError("the mpi backend runs one process for each of " + ranks +
                     " ranks, but this job has " + std::to_string(process_count()) +
                     "; start it with mpirun -n " + ranks);
  }
  longest_timeout = std::max(longest_timeout, options.timeout);
  const std::optional<int> exiting = roll_call(Next::run, longest_timeout);
  if (!exiting) {
    throw CommError("timed out after " + std::to_string(longest_timeout.count()) +
                    " ms of waiting for the other processes to start a run; raise the time-out if "
                    "they are merely slow");
  }
  if (*exiting > 0) {
    throw CommError(
        "a process is exiting, while this one starts a run; every process must make "
        "the same runs");
  }
  MPI_Comm comm = MPI_COMM_NULL;
  check(MPI_Comm_dup(MPI_COMM_WORLD, &comm), "MPI_Comm_dup");
  check(MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
  ++open_worlds;
  return comm;
}

void close_world() {
  --open_worlds;
}

void mark_lost() {
  lost = true;
}

}  // namespace goldshard::mpi
