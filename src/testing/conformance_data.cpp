// Every rank can work out every other rank's input, and so the right answer, without the backend.

#include <algorithm>
#include <array>

#include <goldshard/comm/collectives.hpp>
#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/random.hpp>
#include <goldshard/tensor/reductions.hpp>
#include <goldshard/tensor/sum.hpp>
#include <goldshard/tensor/views.hpp>
#include <goldshard/testing/same_bits.hpp>

#include "core/indexing.hpp"
#include "core/text.hpp"
#include "tensor/strided.hpp"
#include "testing/conformance_checks.hpp"

namespace goldshard::conformance {
namespace {

constexpr std::array float_types{DType::f32, DType::f16, DType::bf16};

void expect(std::string_view what, const Tensor& actual, const Tensor& expected) {
  const BitComparison comparison = same_bits(actual, expected);
  if (!comparison) throw Error(text(what, ": ", to_string(comparison)));
}

// [ranks, ...]: row r is the input of rank r.
Tensor inputs(const Group& group, Shape shape, DType dtype = DType::f32) {
  shape.insert(shape.begin(), group.size());
  const RandomKey key{.name = group.name()};
  return cast(is_float(dtype) ? normal(shape, key) : random_integers(shape, 100, key), dtype);
}

Tensor row(const Tensor& all, int rank) {
  return reshape(slice(all, 0, {rank, rank + 1}), without_axis(all.shape(), 0));
}

// No piece of it repeats at any likely distance.
Tensor noise(std::int64_t count, int seed) {
  const Fresh<std::uint8_t> bytes = allocate<std::uint8_t>({count});
  for (std::int64_t i = 0; i < count; ++i) {
    bytes.data[i] = static_cast<std::uint8_t>((i + seed) * 0x9e3779b97f4a7c15U >> 56);
  }
  return bytes.tensor;
}

int next(const Group& group) {
  return (group.rank() + 1) % group.size();
}

int previous(const Group& group) {
  return (group.rank() + group.size() - 1) % group.size();
}

bool vendor_has(const Group& group, ReduceOp op, DType dtype) {
  try {
    (void)all_reduce(ones({1}, dtype), group, {.op = op, .algorithm = Algorithm::vendor});
    return true;
  } catch (const InputError&) {
    return false;
  }
}

// The results of the three reductions, each put together on every rank.
std::array<std::pair<const char*, Tensor>, 3> reductions(const Tensor& x, const Group& group,
                                                         ReduceOp op, Algorithm algorithm) {
  const int root = group.size() - 1;
  const Tensor whole = all_reduce(x, group, {.op = op, .algorithm = algorithm});
  const auto at_root = reduce(x, group, {.op = op, .root = root, .algorithm = algorithm});
  const Tensor piece = reduce_scatter(x, group, {.op = op, .algorithm = algorithm});
  return {{{"all_reduce", whole},
           {"reduce", broadcast(at_root.value_or(x), group, {.root = root})},
           {"reduce_scatter", gather_tensor(piece, group, 0)}}};
}

void expect_reductions(const Tensor& all, const Group& group, ReduceOp op, Algorithm algorithm) {
  const Tensor expected = op == ReduceOp::sum   ? sum(all, 0)
                          : op == ReduceOp::avg ? mean(all, 0)
                          : op == ReduceOp::min ? min(all, 0)
                                                : max(all, 0);
  for (const auto& [name, actual] : reductions(row(all, group.rank()), group, op, algorithm)) {
    expect(text(name, " (", to_string(op), " by ", to_string(algorithm), ')'), actual, expected);
  }
}

}  // namespace

void bytes_arrive(const Group& world) {
  for (const std::int64_t count : {0, 1, 7, 2048, 2049, 65537, (17 << 20) + 3}) {
    // The directions differ in size, and the tag makes for a long header.
    const auto message = [&](int rank) { return noise(count / (rank + 1), rank); };
    const std::string tag(std::min<std::int64_t>(count, 100'000), 't');
    expect(text("a message of up to ", count, " bytes"),
           send_receive(message(world.rank()), world, next(world), previous(world), {tag}, {tag}),
           message(previous(world)));
  }
}

void messages_keep_their_order(const Group& world) {
  for (int turn = 0; turn < 20; ++turn) {
    const Tensor x = noise(turn % 3 == 0 ? 50'000 : 5, turn);
    // Down a chain, so that the first rank can run ahead of the last.
    if (world.rank() > 0) expect(text("message ", turn), receive(world, previous(world)), x);
    if (next(world) > 0) send(x, world, next(world));
  }
}

void tensors_move(const Group& world) {
  const int rank = world.rank();
  const int root = world.size() - 1;
  for (const DType dtype : {DType::f32, DType::bf16, DType::u8, DType::i64}) {
    for (const std::int64_t width : {0, 3}) {
      const Tensor all = inputs(world, {world.size(), width}, dtype);
      const Tensor x = row(all, rank);
      expect("broadcast", broadcast(x, world, {.root = root}), row(all, root));
      expect("all_gather", all_gather(x, world), all);
      expect("scatter", scatter(x, world, {.root = root}), row(row(all, root), rank));
      expect("all_to_all", all_to_all(x, world), row(transpose(all, 0, 1), rank));
      const std::optional<Tensor> gathered = gather(x, world, {.root = root});
      if (rank == root) expect("gather", gathered.value(), all);
      barrier(world);
    }
  }
  const std::int64_t first = rank * (rank - 1) / 2;  // Rank r holds r values.
  expect("gather_tensor", gather_tensor(arange(Range{first, first + rank}), world, 0),
         arange(root * (root + 1) / 2));
}

void reductions_are_exact(const Group& world) {
  for (const DType dtype : {DType::f32, DType::bf16, DType::i32}) {
    for (const ReduceOp op : {ReduceOp::sum, ReduceOp::avg, ReduceOp::max}) {
      expect_reductions(inputs(world, {world.size() * 3}, dtype), world, op, Algorithm::exact);
    }
  }
  expect_reductions(inputs(world, {world.size(), 20'000}), world, ReduceOp::sum, Algorithm::exact);
  for (const Algorithm algorithm :
       {Algorithm::ring, Algorithm::tree, Algorithm::one_shot, Algorithm::two_shot}) {
    expect_reductions(inputs(world, {world.size(), 5}, DType::i32), world, ReduceOp::sum,
                      algorithm);
  }
}

void split_sums_are_dense(const Group& world) {
  const Tensor a = normal({5, 37}, {.seed = 1});
  const Tensor b = normal({37, 9}, {.seed = 2});
  // With a and -a, every element cancels, and has to be settled exactly.
  const std::array cases{std::pair(a, b),
                         std::pair(concatenate({a, -a}, 1), concatenate({b, b}, 0))};
  for (const auto& [left, right] : cases) {
    const Range mine = balanced_range(right.size(0), world.size(), world.rank());
    const Sum share = Sum::matmul(slice(left, 1, mine), slice(right, 0, mine));
    expect("a matmul split over its inner axis",
           share.partial_over(world.with_reduction(Reduction::exact)).round(DType::f32),
           matmul(left, right));
  }
}

void subgroups_work(const Group& world) {
  const Group pairs = world.split(world.rank() / 2);
  const Group reversed = world.split(world.rank() % 2, -world.rank());
  for (const Group& group : {pairs, reversed, world, reversed.split(0)}) {
    expect(text("the members of ", group.name()),
           all_gather(full({}, world.rank(), DType::i32), group),
           Tensor::from_vector({group.size()}, group.members()));
    expect_reductions(inputs(group, {group.size()}), group, ReduceOp::sum, Algorithm::exact);
  }
}

// Small whole numbers add up exactly in any order.
void vendor_reductions_are_right(const Group& world) {
  for (const Group& group : {world, world.split(world.rank() / 3, -world.rank())}) {
    for (const DType dtype : {DType::f32, DType::f64, DType::i32, DType::u64}) {
      const Tensor all = cast(inputs(group, {group.size(), 3}, DType::i64), dtype);
      for (const ReduceOp op : {ReduceOp::sum, ReduceOp::min, ReduceOp::max}) {
        if (vendor_has(group, op, dtype)) expect_reductions(all, group, op, Algorithm::vendor);
      }
    }
  }
}

std::vector<VendorDeviation> measure_vendor(const Group& world) {
  std::vector<VendorDeviation> rows;
  for (const ReduceOp op : {ReduceOp::sum, ReduceOp::avg}) {
    for (const DType dtype : float_types) {
      if (!vendor_has(world, op, dtype)) continue;
      for (const std::int64_t each : {16, 1024, 32768}) {
        const Tensor x = cast(normal({each * world.size()}, {.step = world.rank()}), dtype);
        const Tensor exact = all_reduce(x, world, {.op = op, .algorithm = Algorithm::exact});
        for (const auto& [name, actual] : reductions(x, world, op, Algorithm::vendor)) {
          const BitComparison found = same_bits(actual, exact);
          rows.push_back({name, op, dtype, found.elements, found.differing, found.max_ulps});
        }
      }
    }
  }
  return rows;
}

}  // namespace goldshard::conformance
