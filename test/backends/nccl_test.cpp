// The NCCL plug-in's own code, linked to a double of NCCL and CUDA.

#include <doctest/doctest.h>
#include <nccl.h>

#include <future>

#include <goldshard/comm/collectives.hpp>
#include <goldshard/comm/plugin.hpp>
#include <goldshard/testing/conformance.hpp>

#include "backends/nccl_double/control.hpp"

namespace goldshard {
namespace {

using doctest::Contains;
using nccl_double::Fault;
using namespace std::chrono_literals;

const RunOptions on_double{.backend = NCCL_DOUBLE};

void expect_no_complaints() {
  for (const std::string& complaint : nccl_double::complaints()) FAIL_CHECK(complaint);
}

void reduce_twice(const Group& world) {
  (void)all_reduce(ones({5}), world);
  (void)all_reduce(ones({5}), world, {.algorithm = Algorithm::vendor});
}

// Each rank has a thread that stands for its process, and sees the given GPUs.
void run_confined(const std::vector<std::vector<int>>& gpus) {
  const int ranks = static_cast<int>(gpus.size());
  Backends hosts = connect_threads({ranks});
  const auto process = [&](int rank) {
    nccl_double::confine_to(gpus[rank]);
    const auto host = [&](const WorldOptions&) {
      Backends mine;
      mine.push_back(std::move(hosts[rank]));
      return mine;
    };
    const auto connect = [&](const WorldOptions& options) {
      Backends mine;
      goldshard_plugin_connect(options, host, mine);
      return mine;
    };
    run_ranks(ranks, reduce_twice, {.backend = "nccl", .connect = connect});
  };
  std::vector<std::future<void>> processes(ranks);
  for (int rank = 0; rank < ranks; ++rank)
    processes[rank] = std::async(std::launch::async, process, rank);
  for (std::future<void>& each : processes) each.get();
}

TEST_CASE("the NCCL plug-in conforms") {
  for (const int ranks : {1, 2, 4}) {
    nccl_double::reset();
    const ConformanceReport report = check_backend(ranks, on_double);
    CHECK_MESSAGE(report.status() == (ranks == 1 ? Status::inconclusive : Status::pass), ranks,
                  " ranks:\n", to_string(report));
    REQUIRE(report.vendor.size() == 54);  // 3 collectives, 2 ops, 3 dtypes and 3 sizes.
    // Sums of f32: one addition is correctly rounded, but three are not.
    CHECK((report.vendor[8].differing > 0) == (ranks == 4));
    expect_no_complaints();
  }
}

TEST_CASE("too few GPUs are refused") {
  nccl_double::reset({.devices = 2});
  CHECK_THROWS_WITH_AS(run_ranks(3, reduce_twice, on_double),
                       Contains("a GPU for each of the 3 ranks on this host, but sees 2"),
                       InputError);
  nccl_double::reset({.devices = 0});
  CHECK_THROWS_WITH_AS(run_ranks(1, reduce_twice, on_double), Contains("needs an NVIDIA GPU"),
                       InputError);
  expect_no_complaints();
}

TEST_CASE("GPUs are told apart by what they are, not by their numbers") {
  nccl_double::reset();
  CHECK_NOTHROW(run_confined({{5}, {2}, {7}}));
  CHECK_NOTHROW(run_confined({{0, 1}, {2, 3}, {0, 1}, {2, 3}}));
  CHECK_NOTHROW(run_confined({{0, 1}, {1, 2}, {0}}));
  CHECK_THROWS_WITH_AS(run_confined({{3}, {0, 1, 2}, {3}}),
                       Contains("a GPU for each of the 2 ranks on this host, but sees 1"),
                       InputError);
  expect_no_complaints();
}

TEST_CASE("ranks that wait on the host hear of a failure before any communicator is aborted") {
  const auto program = [](const Group& world) {
    const Group pair = world.split(world.rank() / 2);
    (void)all_reduce(ones({5}), pair, {.algorithm = Algorithm::vendor});
    barrier(world);
  };
  nccl_double::reset({.faulty_call = "ncclAllReduce", .fault = Fault::fails_later});
  CHECK_THROWS_WITH_AS(run_ranks(4, program, on_double), Contains("network error"), CommError);
  expect_no_complaints();
}

TEST_CASE("an error on one GPU ends the run with its cause, and releases everything") {
  for (const char* call : {"cudaMalloc", "cudaMemcpyAsync", "ncclCommInitRankConfig", "ncclSend",
                           "ncclRecv", "ncclAllReduce"}) {
    nccl_double::reset({.faulty_call = call});
    CHECK_THROWS_WITH_AS(run_ranks(3, reduce_twice, on_double), Contains(call), CommError);
    expect_no_complaints();
  }
}

TEST_CASE("asynchronous errors are polled for, and stalls meet the deadline") {
  for (const std::string call : {"ncclCommInitRankConfig", "ncclRecv", "ncclAllReduce"}) {
    CAPTURE(call);
    nccl_double::reset({.faulty_call = call, .fault = Fault::fails_later});
    CHECK_THROWS_WITH_AS(run_ranks(3, reduce_twice, on_double), Contains("network error"),
                         CommError);
    expect_no_complaints();
    nccl_double::reset({.faulty_call = call, .fault = Fault::stalls});
    CHECK_THROWS_WITH_AS(run_ranks(3, reduce_twice, {.backend = NCCL_DOUBLE, .timeout = 200ms}),
                         Contains("timed out"), CommError);
    expect_no_complaints();
  }
}

TEST_CASE("the double is strict") {
  nccl_double::reset();
  void* device = nullptr;
  cudaStream_t stream = nullptr;
  int host = 7;
  int back = 0;
  REQUIRE(cudaSetDevice(0) == cudaSuccess);
  REQUIRE(cudaMalloc(&device, 4) == cudaSuccess);
  REQUIRE(cudaStreamCreateWithFlags(&stream, 0) == cudaSuccess);
  CHECK(cudaMemcpyAsync(device, &host, 8, cudaMemcpyHostToDevice, stream) != cudaSuccess);
  CHECK(cudaMemcpyAsync(&back, &host, 4, cudaMemcpyDeviceToHost, stream) != cudaSuccess);
  CHECK(cudaMemcpyAsync(device, &host, 4, cudaMemcpyHostToDevice, stream) == cudaSuccess);
  CHECK(cudaMemcpyAsync(&back, device, 4, cudaMemcpyDeviceToHost, stream) == cudaSuccess);
  CHECK(back == 0);
  CHECK(cudaStreamSynchronize(stream) == cudaSuccess);
  CHECK(back == 7);

  ncclUniqueId id{};
  ncclComm_t comm = nullptr;
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  ncclResult_t state = ncclInProgress;
  ncclGetUniqueId(&id);
  REQUIRE(ncclCommInitRankConfig(&comm, 1, id, 0, &config) == ncclInProgress);
  CHECK(ncclAllReduce(device, device, 1, ncclInt32, ncclSum, comm, stream) == ncclInvalidArgument);
  while (state == ncclInProgress) ncclCommGetAsyncError(comm, &state);
  CHECK(ncclAllReduce(&host, device, 1, ncclInt32, ncclSum, comm, stream) == ncclInvalidArgument);
  CHECK(ncclSend(device, 1, ncclInt32, 1, comm, stream) == ncclInvalidArgument);

  CHECK(nccl_double::complaints().size() == 8);  // Five misuses, and three things still held.
  ncclCommAbort(comm);
  cudaFree(device);
  cudaStreamDestroy(stream);
}

}  // namespace
}  // namespace goldshard
