#pragma once

#include <vector>

#include <goldshard/testing/conformance.hpp>

// The parts of `check_backend`. Each check throws if the backend fails it.
namespace goldshard::conformance {

// What one rank does in a program that must succeed.
void bytes_arrive(const Group& world);
void messages_keep_their_order(const Group& world);
void tensors_move(const Group& world);
void reductions_are_exact(const Group& world);
void split_sums_are_dense(const Group& world);
void subgroups_work(const Group& world);
void vendor_reductions_are_right(const Group& world);
void mismatches_are_named(const Group& world);

[[nodiscard]] std::vector<VendorDeviation> measure_vendor(const Group& world);

// Whole runs that must fail, on two ranks or more.
void exceptions_reach_everyone(int ranks, const RunOptions& options);
void early_finish_is_reported(int ranks, const RunOptions& options);
void cycles_are_reported(int ranks, const RunOptions& options);
void stuck_ranks_time_out(int ranks, const RunOptions& options);

}  // namespace goldshard::conformance
