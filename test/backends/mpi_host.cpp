// A program that uses MPI itself, with goldshard inside.

#define DOCTEST_CONFIG_IMPLEMENT
#include <doctest/doctest.h>
#include <mpi.h>

#include <algorithm>
#include <thread>

#include <goldshard/comm/collectives.hpp>
#include <goldshard/comm/run_ranks.hpp>

namespace goldshard {
namespace {

using doctest::Contains;

const RunOptions on_mpi{.backend = "mpi"};

double count_ranks(const Group& world) {
  return all_reduce(ones({}), world).item();
}

TEST_CASE("the host's messages and error handler are left alone") {
  int rank = 0;
  int received = -1;
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Irecv(&received, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &request);
  CHECK(run_ranks(3, count_ranks, on_mpi) == std::vector{3.0});
  MPI_Send(&rank, 1, MPI_INT, (rank + 1) % 3, 0, MPI_COMM_WORLD);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  CHECK(received == (rank + 2) % 3);

  MPI_Errhandler handler = MPI_ERRHANDLER_NULL;
  MPI_Comm_get_errhandler(MPI_COMM_WORLD, &handler);
  CHECK(handler == MPI_ERRORS_ARE_FATAL);
}

TEST_CASE("a wrong process count and a wrong thread are refused") {
  CHECK_THROWS_WITH_AS(run_ranks(2, count_ranks, on_mpi), Contains("mpirun -n 2"), InputError);
  std::thread([] {
    CHECK_THROWS_WITH_AS(run_ranks(3, count_ranks, on_mpi), Contains("MPI_THREAD_SERIALIZED"),
                         InputError);
  }).join();
}

TEST_CASE("a cycle across subgroups is found without the time-out, and a slow rank is no cycle") {
  const auto cycle = [](const Group& world) {
    std::vector<Group> without;
    for (const int rank : {0, 1, 2}) without.push_back(world.split(world.rank() == rank ? 1 : 0));
    barrier(without[(world.rank() + 2) % 3]);
  };
  CHECK_THROWS_WITH_AS(run_ranks(3, cycle, on_mpi), Contains("rank 2 waits for rank 0"), CommError);

  const auto slow = [](const Group& world) {
    if (world.rank() == 0) std::this_thread::sleep_for(std::chrono::milliseconds(300));
    if (world.rank() > 0) (void)receive(world, world.rank() - 1);
    if (world.rank() < 2) send(ones({1}), world, world.rank() + 1);
    return count_ranks(world);
  };
  CHECK(run_ranks(3, slow, on_mpi) == std::vector{3.0});
}

TEST_CASE("more than 2^31 bytes travel" * doctest::skip()) {
  static constexpr std::int64_t size = (std::int64_t{1} << 31) + 5;
  const auto program = [](const Group& world) {
    if (world.rank() == 0) send(ones({size}, DType::u8), world, 1);
    if (world.rank() != 1) return;
    const Buffer bytes = receive(world, 0).buffer();
    CHECK(std::count(bytes.data.get(), bytes.data.get() + bytes.size, std::byte{1}) == size);
  };
  run_ranks(3, program, on_mpi);
}

}  // namespace
}  // namespace goldshard

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  const int status = doctest::Context(argc, argv).run();
  MPI_Finalize();
  return status;
}
