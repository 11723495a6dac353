#pragma once

#include <functional>

#include <goldshard/comm/run_ranks.hpp>

namespace goldshard::test {

/// Runs `fn`, which may CHECK, on `ranks` threads. Under mpirun with GOLDSHARD_TEST_BACKEND=mpi it
/// runs on the processes instead, if there are `ranks` of them, and otherwise not at all; so keep
/// every assertion inside `fn`, and share no memory between ranks.
void on_ranks(int ranks, const std::function<void(const Group&)>& fn);

}  // namespace goldshard::test
