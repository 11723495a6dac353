// MPI_Allreduce of f32, timed as bench/collectives_bench.cpp times ours. It prints the median of
// five batches as lines of "ranks bytes microseconds".
//
//     mpirun -n 4 --oversubscribe build/bin/mpi_all_reduce

#include <mpi.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <vector>

namespace {

double seconds_per_call(int bytes) {
  const int count = bytes / 4;
  const int batch = std::clamp((256 << 20) / bytes, 1, 10'000);
  const std::vector<float> x(count, 0.1F);
  std::vector<float> total(count);
  const auto reduce = [&] {
    MPI_Allreduce(x.data(), total.data(), count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  };
  for (int i = 0; i < 3; ++i) reduce();
  MPI_Barrier(MPI_COMM_WORLD);
  const double start = MPI_Wtime();
  for (int i = 0; i < batch; ++i) reduce();
  double slowest = (MPI_Wtime() - start) / batch;
  MPI_Allreduce(MPI_IN_PLACE, &slowest, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return slowest;
}

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  int rank = 0;
  int ranks = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  for (const int bytes : {4, 64 << 10, 1 << 20, 16 << 20}) {
    std::array<double, 5> seconds{};
    for (double& each : seconds) each = seconds_per_call(bytes);
    std::sort(seconds.begin(), seconds.end());
    if (rank == 0) std::printf("%d %d %.3f\n", ranks, bytes, seconds[2] * 1e6);
  }
  MPI_Finalize();
}
