#pragma once

#include <cstdlib>
#include <initializer_list>

// What mpirun or srun has told this process, which is known before any backend has started.
namespace goldshard::cli {

namespace detail {
inline int first_set(std::initializer_list<const char*> variables, int otherwise) {
  for (const char* name : variables) {
    const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
    if (value != nullptr) return std::atoi(value);
  }
  return otherwise;
}
}  // namespace detail

[[nodiscard]] inline int launched_rank() {
  return detail::first_set({"OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK"}, 0);
}

[[nodiscard]] inline int launched_processes(int otherwise) {
  // With PMIx, only Slurm's own variable has the size. But a shell in an allocation is a step too,
  // of one task that no MPI has launched.
  const int tasks = detail::first_set({"SLURM_STEP_NUM_TASKS"}, 0);
  const bool is_job = tasks > (detail::first_set({"PMIX_RANK"}, -1) >= 0 ? 0 : 1);
  return detail::first_set({"OMPI_COMM_WORLD_SIZE", "PMI_SIZE"}, is_job ? tasks : otherwise);
}

}  // namespace goldshard::cli
