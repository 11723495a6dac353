// A program that leaves MPI to goldshard, and whose rank 0 does not exit with the others.

#include <iostream>
#include <string_view>
#include <thread>

#include <goldshard/comm/run_ranks.hpp>

int main(int argc, char** argv) {
  using namespace goldshard;
  using namespace std::chrono_literals;
  const bool is_stuck = argc > 1 && std::string_view(argv[1]) == "is-stuck";
  const auto run = [&] {
    return run_ranks(is_stuck ? 2 : 3, std::mem_fn(&Group::is_main),
                     {.backend = "mpi", .timeout = 1s});
  };
  if (!run().front()) return 0;
  while (is_stuck) std::this_thread::sleep_for(1h);
  try {
    run();
  } catch (const CommError& error) {
    std::cerr << error.what() << '\n';
    return 3;
  }
}
