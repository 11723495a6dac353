// Every rank draws the same dense layers, shards them, and must get the dense results.
// In MLX's words, the column layer is all-to-sharded and the row layer sharded-to-all.
#include <goldshard/autodiff/ops.hpp>
#include <goldshard/nn/attention.hpp>
#include <goldshard/parallel/quantized_linear.hpp>

#include "support/checks.hpp"
#include "support/world.hpp"

namespace goldshard {
namespace {

constexpr Quantization four_bits{.bits = 4, .group_size = 32};

void on_two_and_four_ranks(const std::function<void(const Group&)>& fn) {
  for (const int ranks : {2, 4}) test::on_ranks(ranks, fn);
}

// in → hidden, sigmoid, hidden → out. This rank must hold the hidden features `own`.
template <class Column, class Row, class Dense>
void check_pair(const Dense& up, const Dense& down, const Group& group, Range own,
                const Sharding& sharding = {}) {
  const Column column(up, group, {.sharding = sharding});
  const Row row(down, group, {.sharding = sharding});
  const Variable x = constant(normal({3, 64}, {.name = "x"}));

  CHECK(same_bits(column(x).value(), slice(up(x).value(), 1, own)));
  CHECK(same_bits(row(sigmoid(column(x))).value(), down(sigmoid(up(x))).value()));
}

TEST_CASE("a column and a row layer equal the dense pair, plain and quantized") {
  on_two_and_four_ranks([](const Group& group) {
    const Linear up("up", 64, 128);
    const Linear down("down", 128, 64);
    const std::int64_t share = 128 / group.size();
    const Range own{group.rank() * share, (group.rank() + 1) * share};
    check_pair<ColumnParallelLinear, RowParallelLinear>(up, down, group, own);
    check_pair<QuantizedColumnParallelLinear, QuantizedRowParallelLinear>(
        QuantizedLinear(up, four_bits), QuantizedLinear(down, four_bits), group, own);
  });
}

// The first rank takes one more `unit` than the `share` of the others.
Range uneven_range(const Group& group, std::int64_t share, std::int64_t unit) {
  return {group.is_main() ? 0 : group.rank() * share + unit, (group.rank() + 1) * share + unit};
}

TEST_CASE("layers split evenly by default, and unevenly on request") {
  on_two_and_four_ranks([](const Group& group) {
    const int n = group.size();
    const Linear up("up", 64, 6 * n + 1);
    const std::string refusal = "ColumnParallelLinear: cannot split " + std::to_string(6 * n + 1) +
                                " output features evenly over " + std::to_string(n) + " ranks";
    CHECK_REFUSES(ColumnParallelLinear(up, group), refusal.c_str());
    CHECK_REFUSES(QuantizedColumnParallelLinear(QuantizedLinear(up), group), refusal.c_str());
    check_pair<ColumnParallelLinear, RowParallelLinear>(
        up, Linear("down", 6 * n + 1, 64), group, uneven_range(group, 6, 1), {Split::balanced});
  });
}

TEST_CASE("a quantized row split never cuts a group") {
  on_two_and_four_ranks([](const Group& group) {
    const int n = group.size();
    const QuantizedLinear up(Linear("up", 64, 32 * n + 32), four_bits);
    const QuantizedLinear down(Linear("down", 32 * n + 32, 64), four_bits);
    const std::string refusal =
        "QuantizedRowParallelLinear with quantization groups of 32: cannot split " +
        std::to_string(32 * n + 32) + " input features in runs of 32 evenly over " +
        std::to_string(n) + " ranks";
    CHECK_REFUSES(QuantizedRowParallelLinear(down, group), refusal.c_str());
    check_pair<QuantizedColumnParallelLinear, QuantizedRowParallelLinear>(
        up, down, group, uneven_range(group, 32, 32), {.split = Split::balanced, .unit = 32});
  });
}

// `column` and `row` apply a dense layer to an input, as it is or sharded.
Tensor block_logits(const auto& column, const auto& row) {
  Variable x = constant(normal({1, 6, 32}, {.name = "x"}));
  const auto heads = [&](const char* name) {
    return reshape(column(Linear(name, 32, 32), x), {1, 6, -1, 8});
  };
  const Variable attended = attention(heads("q"), heads("k"), heads("v"));
  x = x + row(Linear("o", 32, 32), reshape(attended, {1, 6, -1}));
  x = x + row(Linear("down", 64, 32), silu(column(Linear("up", 32, 64), x)));
  return Linear("head", 32, 50)(x).value();
}

TEST_CASE("a transformer block gives the dense logits and greedy tokens") {
  on_two_and_four_ranks([](const Group& group) {
    const auto whole = [](const Linear& layer, const Variable& x) { return layer(x); };
    const auto column = [&](const Linear& layer, const Variable& x) {
      return ColumnParallelLinear(layer, group)(x);
    };
    const auto row = [&](const Linear& layer, const Variable& x) {
      return RowParallelLinear(layer, group)(x);
    };
    const Tensor dense = block_logits(whole, whole);
    const Tensor sharded = block_logits(column, row);
    CHECK(dense.shape() == Shape{1, 6, 50});
    CHECK(same_bits(sharded, dense));
    CHECK(same_bits(argmax(sharded, -1), argmax(dense, -1)));
  });
}

}  // namespace
}  // namespace goldshard
