#pragma once

#include "cli/job_options.hpp"
#include "train/checkpoint.hpp"

// How a checkpoint's settings and the command line meet.
namespace goldshard::cli {

/// Every option that decides the bits of a run, and the step at which it is to end.
[[nodiscard]] RunSettings settings_of(const JobOptions& options);

/// Gives the options that `flags` leave open the checkpoint's values, and returns the job that
/// continues it. Throws an InputError that names every option that contradicts it.
[[nodiscard]] Job resume_job(const Checkpoint& checkpoint, JobOptions& options, Flags flags);

}  // namespace goldshard::cli
