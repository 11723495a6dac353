#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include <goldshard/nn/layers.hpp>
#include <goldshard/parallel/linear.hpp>
#include <goldshard/parallel/pipeline.hpp>

#include "support/gradients.hpp"
#include "support/world.hpp"

namespace goldshard::test {
namespace {

TEST_CASE("1F1B has the dense bits, and stage s of p has at most p - s micro-batches under way") {
  for (const int ranks : {1, 2, 3, 5}) {
    on_ranks(ranks, [&](const Group& stages) {
      const int stage = stages.rank();
      const auto layer = [](int number) { return Linear("layer" + std::to_string(number), 4, 4); };
      const Tensor x = noise({7, 4});
      const Linear dense = layer(stage);
      Variable dense_out = constant(x);
      for (int i = 0; i < ranks; ++i) dense_out = tanh((i == stage ? dense : layer(i))(dense_out));
      backward(dense_out, full({7, 4}, 1.0 / 7));

      for (const int count : {1, 2, 3, 5, 9}) {
        INFO("stage ", stage, " of ", ranks, ", ", count, " micro-batches");
        const Linear mine = layer(stage);
        const std::vector<Tensor> batches = split(x, 0, balanced_sizes(7, count));
        int finished = 0;
        int most = 0;
        const auto forward = [&](int m, const std::optional<Variable>& input) {
          Variable y = tanh(mine(input.value_or(constant(batches[m]))));
          most = std::max(most, m + 1 - finished);
          y.on_gradient([&, m](const Tensor&) { CHECK(finished++ == m); });
          return y;
        };
        PipelineOptions options{.micro_batches = count,
                                .loss_gradient = 1.0 / 7,
                                .schedule = Schedule::one_forward_one_backward};
        const std::vector<Tensor> outputs = run_pipeline(stages, forward, options);
        CHECK(finished == count);
        CHECK(most == std::min(count, ranks - stage));
        CHECK(same_bits(mine.weight().grad(), dense.weight().grad()));

        options.backward = false;
        const std::vector<Tensor> alone = run_pipeline(stages, forward, options);
        CHECK(finished == count);
        if (stage + 1 < ranks) continue;
        CHECK(same_bits(concatenate(outputs, 0), dense_out.value()));
        CHECK(same_bits(concatenate(alone, 0), dense_out.value()));
      }
    });
  }
}

TEST_CASE("a recomputed block may hold collectives") {
  for (const int ranks : {2, 3}) {
    on_ranks(ranks, [](const Group& group) {
      const Linear up("up", 4, 6);
      const Linear down("down", 6, 4);
      const ColumnParallelLinear column(up, group);
      const RowParallelLinear row(down, group);
      const Variable dense(noise({5, 4}));
      const auto plain = [&](const Variable& v) { return v + down(tanh(up(v))); };
      backward(plain(plain(dense)), noise({5, 4}, 2));

      const Variable x(dense.value());
      const auto block = [&](const Variable& v) { return v + row(tanh(column(v))); };
      backward(recompute(block, recompute(block, x)), noise({5, 4}, 2));
      const Parameter& shard = column.local().weight();
      CHECK(same_bits(x.grad(), dense.grad()));
      CHECK(same_bits(shard.grad(), slice(up.weight().grad(), shard.slice())));
    });
  }
}

}  // namespace
}  // namespace goldshard::test
