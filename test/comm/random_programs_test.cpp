// Random programs of collectives, against a model that knows all ranks' values and has no threads.
// The values are small whole numbers, so that every order of addition gives the same result.

#include <algorithm>
#include <array>
#include <cstdlib>
#include <random>
#include <stdexcept>
#include <thread>

#include "comm/support.hpp"

namespace goldshard {
namespace {

using Values = std::vector<double>;

enum class Kind {
  all_reduce,
  reduce,
  reduce_scatter,
  exact_sum,
  broadcast,
  all_gather,
  gather,
  scatter,
  all_to_all,
  shift,
  count
};
enum class Fault { none, throws, returns, shape, dtype, tag, collective, group, count };

struct Step {
  Kind kind;
  int grouping;  // 0: the world. 1: runs of `stride` ranks. 2: every `stride`-th rank, reversed.
  int width;     // A rank passes [group size, width].
  int root;      // Modulo the group's size.
  ReduceOp op;
  Algorithm algorithm;
  DType dtype;
  int sleeper;
};

struct Program {
  int ranks;
  int stride;
  std::vector<Step> steps;
  Fault fault = Fault::none;
  int faulty_step = -1;
  int faulty_rank = -1;
};

Program make_program(unsigned seed) {
  std::mt19937 engine(seed);
  const auto below = [&](auto bound) {
    return static_cast<int>(engine() % static_cast<int>(bound));
  };
  Program program{.ranks = 1 + below(16), .stride = 1 + below(4)};
  program.steps.resize(1 + below(5));
  for (Step& step : program.steps) {
    step = {static_cast<Kind>(below(Kind::count)),
            below(3),
            below(3),
            below(16),
            std::array{ReduceOp::sum, ReduceOp::min, ReduceOp::max}[below(3)],
            all_algorithms[below(all_algorithms.size())],
            std::array{DType::f32, DType::f16, DType::f64, DType::i16, DType::u64}[below(5)],
            below(4 * program.ranks)};
    if (step.kind == Kind::exact_sum) step.dtype = DType::f32;
  }
  if (seed % 2 == 0) return program;
  program.fault = program.ranks == 1 ? Fault::throws : static_cast<Fault>(1 + below(7));
  program.faulty_step = below(program.steps.size());
  program.faulty_rank = below(program.ranks);
  Step& step = program.steps[program.faulty_step];
  step.grouping = 0;  // So that there is somebody to disagree with.
  if (step.kind == Kind::shift) step.kind = Kind::all_gather;
  if (step.kind == Kind::exact_sum && program.fault == Fault::dtype) step.kind = Kind::all_reduce;
  return program;
}

Values input_of(int world_rank, int step_index, int count) {
  Values values(count);
  for (int i = 0; i < count; ++i) values[i] = (world_rank * 37 + step_index * 11 + i * 5) % 101;
  return values;
}

std::vector<int> members_of(const Program& program, int grouping, int rank) {
  std::vector<int> members;
  for (int other = 0; other < program.ranks; ++other) {
    const int stride = program.stride;
    if (grouping == 0 || (grouping == 1 && other / stride == rank / stride) ||
        (grouping == 2 && other % stride == rank % stride)) {
      members.push_back(other);
    }
  }
  if (grouping == 2) std::reverse(members.begin(), members.end());
  return members;
}

Values model(const Program& program, int index, int world_rank) {
  const Step& step = program.steps[index];
  const std::vector<int> members = members_of(program, step.grouping, world_rank);
  const int size = static_cast<int>(members.size());
  const auto rank = std::find(members.begin(), members.end(), world_rank) - members.begin();
  const int root = step.root % size;
  const auto input = [&](auto r) { return input_of(members[r], index, size * step.width); };
  const auto piece = [&](const Values& x) {
    return Values(x.begin() + rank * step.width, x.begin() + (rank + 1) * step.width);
  };

  const ReduceOp op = step.kind == Kind::exact_sum ? ReduceOp::sum : step.op;
  Values total = input(0);
  Values stacked;
  Values swapped;
  for (int r = 0; r < size; ++r) {
    const Values x = input(r);
    for (std::size_t i = 0; r > 0 && i < x.size(); ++i) {
      total[i] = op == ReduceOp::sum   ? total[i] + x[i]
                 : op == ReduceOp::min ? std::min(total[i], x[i])
                                       : std::max(total[i], x[i]);
    }
    stacked.insert(stacked.end(), x.begin(), x.end());
    for (const double value : piece(x)) swapped.push_back(value);
  }
  // In the order of `Kind`.
  const std::array results{total,
                           rank == root ? total : Values(),
                           piece(total),
                           total,
                           input(root),
                           stacked,
                           rank == root ? stacked : Values(),
                           piece(input(root)),
                           swapped,
                           input((rank + size - root) % size)};
  return results[static_cast<int>(step.kind)];
}

Tensor call(const Step& step, const Tensor& x, const Group& group, const std::string& tag) {
  const int size = group.size();
  const int root = step.root % size;
  switch (step.kind) {
    case Kind::all_reduce:
      return all_reduce(x, group, {step.op, step.algorithm, tag});
    case Kind::reduce:
      return reduce(x, group, {step.op, root, step.algorithm, tag}).value_or(Tensor());
    case Kind::reduce_scatter:
      return reduce_scatter(x, group, {.op = step.op, .algorithm = step.algorithm, .tag = tag});
    case Kind::exact_sum:
      return Sum(x).partial_over(group).round(DType::f32, {.tag = tag});
    case Kind::broadcast:
      return broadcast(x, group, {root, tag});
    case Kind::all_gather:
      return all_gather(x, group, {tag});
    case Kind::gather:
      return gather(x, group, {root, tag}).value_or(Tensor());
    case Kind::scatter:
      return scatter(x, group, {root, tag});
    case Kind::all_to_all:
      return all_to_all(x, group, {.tag = tag});
    default:
      return send_receive(x, group, (group.rank() + root) % size,
                          (group.rank() + size - root) % size);
  }
}

std::vector<Values> run_rank(const Program& program, const Group& world) {
  const int rank = world.rank();
  const std::array groups{world, world.split(rank / program.stride),
                          world.split(rank % program.stride, -rank), world.split(0, 0, "twin")};
  std::vector<Values> results;
  for (int index = 0; index < std::ssize(program.steps); ++index) {
    Step step = program.steps[index];
    const bool is_faulty = index == program.faulty_step && rank == program.faulty_rank;
    const Fault fault = is_faulty ? program.fault : Fault::none;
    if (step.sleeper == rank)
      std::this_thread::sleep_for(std::chrono::microseconds(20 * step.root));
    if (fault == Fault::throws) throw std::domain_error("planted");
    if (fault == Fault::returns) break;
    if (fault == Fault::shape) ++step.width;
    if (fault == Fault::dtype) step.dtype = DType::i32;
    if (fault == Fault::collective) barrier(world);
    const Group& group = groups[fault == Fault::group ? 3 : step.grouping];
    const Tensor x({group.size(), step.width}, input_of(rank, index, group.size() * step.width),
                   step.dtype);
    results.push_back(call(step, x, group, fault == Fault::tag ? "odd" : "").to_vector());
  }
  return results;
}

std::string expected_error(const Program& program) {
  const std::string culprit = "rank " + std::to_string(program.faulty_rank);
  if (program.fault == Fault::returns) return culprit + " has finished";
  if (program.fault == Fault::collective) return culprit + " called barrier()";
  if (program.fault == Fault::group) return "of group \"twin\"";
  return culprit + " passed";
}

TEST_CASE("random programs match the model, or end in the planted error") {
  const char* asked = std::getenv("GOLDSHARD_TEST_PROGRAMS");  // NOLINT(concurrency-mt-unsafe)
  const unsigned programs = asked != nullptr ? std::stoul(asked) : 2000;
  for (unsigned seed = 0; seed < programs; ++seed) {
    CAPTURE(seed);
    const Program program = make_program(seed);
    const auto run = [&] {
      return run_ranks(program.ranks, [&](const Group& world) { return run_rank(program, world); });
    };
    if (program.fault == Fault::throws) {
      CHECK_THROWS_WITH_AS(run(), "planted", std::domain_error);
    } else if (program.fault != Fault::none) {
      CHECK_THROWS_WITH_AS(run(), Contains(expected_error(program).c_str()), CommError);
    } else {
      const auto results = run();
      for (int rank = 0; rank < program.ranks; ++rank) {
        for (int index = 0; index < std::ssize(program.steps); ++index) {
          REQUIRE(results[rank][index] == model(program, index, rank));
        }
      }
    }
  }
}

}  // namespace
}  // namespace goldshard
