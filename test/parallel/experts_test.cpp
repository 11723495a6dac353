#include <cstddef>
#include <cstdint>
#include <vector>

#include <goldshard/optim/optimizer.hpp>
#include <goldshard/parallel/experts.hpp>

#include "support/gradients.hpp"
#include "support/world.hpp"

namespace goldshard::test {
namespace {

// Five experts of width 3 on 4 features. Seven tokens choose two each, and none chooses expert 3.
struct Mixture {
  explicit Mixture(DType dtype)
      : gate_up("gate_up", noise({5, 6, 4}, 1), {.dtype = dtype}),
        down("down", noise({5, 4, 3}, 2), {.dtype = dtype}),
        x(noise({7, 4}, 3, dtype)),
        weights(noise({7, 2}, 4, dtype)),
        dy(noise({7, 4}, 5, dtype)) {}

  Parameter gate_up, down;
  Variable x, weights;
  Tensor dy;
  Tensor chosen{{7, 2}, {4, 0, 1, 2, 0, 1, 2, 4, 0, 4, 4, 1, 0, 2}, DType::i64};
};

// One token and one expert at a time, from ordinary ops.
Variable mixture_by_loop(const Mixture& m) {
  const std::vector<std::int64_t> chosen = m.chosen.to_vector<std::int64_t>();
  std::vector<Variable> rows;
  for (std::int64_t t = 0; t < 7; ++t) {
    Variable row = constant(zeros({1, 4}, m.x.dtype()));
    for (std::int64_t j = 0; j < 2; ++j) {
      const Range e{chosen[2 * t + j], chosen[2 * t + j] + 1};
      const Variable both =
          linear(slice(m.x, 0, {t, t + 1}), reshape(slice(m.gate_up, 0, e), {6, 4}));
      const Variable middle = silu(slice(both, 1, {0, 3})) * slice(both, 1, {3, 6});
      row = row + linear(middle, reshape(slice(m.down, 0, e), {4, 3})) *
                      slice(slice(m.weights, 0, {t, t + 1}), 1, {j, j + 1});
    }
    rows.push_back(row);
  }
  return concatenate(rows, 0);
}

TEST_CASE("dense Experts agree with a loop over the tokens, forward and backward") {
  const Mixture plain(DType::f64);
  const Variable expected = mixture_by_loop(plain);
  backward(expected, plain.dy);

  const Mixture m(DType::f64);
  const Experts experts(m.gate_up, m.down);
  const Variable y = experts(m.x, m.chosen, m.weights);
  backward(y, m.dy);
  CHECK(relative_error(y.value(), expected.value()) < 1e-12);
  CHECK(relative_error(m.x.grad(), plain.x.grad()) < 1e-12);
  CHECK(relative_error(m.weights.grad(), plain.weights.grad()) < 1e-12);
  CHECK(relative_error(experts.parameters()[0].grad(), plain.gate_up.grad()) < 1e-12);
  CHECK(relative_error(experts.parameters()[1].grad(), plain.down.grad()) < 1e-12);
  CHECK_GRADIENTS(experts(x[0], m.chosen, route(x[1], m.chosen).weights), m.x.value(),
                  noise({7, 5}));
}

template <class Strategy>
void check_experts(const Group& world, const ParallelSizes& sizes, DType dtype) {
  INFO("tp ", sizes.tensor, ", dp ", sizes.data, ", ep ", sizes.expert, ", ", to_string(dtype));
  const Mixture m(dtype);
  const Experts dense(m.gate_up, m.down);
  const Variable expected = dense(m.x, m.chosen, m.weights);
  backward(expected, m.dy);
  const StepReport dense_report = Optimizer(dense.parameters(), AdamW{}).step();

  const ParallelGroups groups = make_parallel_groups(world, sizes);
  const Experts experts(m.gate_up, m.down, groups);
  Strategy optimizer(experts.parameters(), groups, AdamW{});
  const int rank = groups.data.rank();  // The first of several has no token.
  const Range mine = sizes.data == 1 ? Range{0, 7}
                     : rank == 0     ? Range{0, 0}
                                     : balanced_range(7, sizes.data - 1, rank - 1);
  const auto own = [&](const Tensor& all) { return slice(all, 0, mine); };
  const Variable x(own(m.x.value()));
  const Variable weights(own(m.weights.value()));
  const Variable y = [&] {
    const Gathered whole(experts.parameters());
    return experts(x, own(m.chosen), weights);
  }();
  backward(y, own(m.dy));
  CHECK(same_bits(y.value(), own(expected.value())));
  CHECK(same_bits(x.grad(), own(m.x.grad())));
  CHECK(same_bits(weights.grad(), own(m.weights.grad())));

  const StepReport report = optimizer.step();
  CHECK(report.grad_norm == dense_report.grad_norm);
  for (const auto& [name, part] : report.gradients)
    CHECK(same_bits(part.value, slice(dense_report.gradients.at(name).value, part.slice)));
  for (std::size_t i = 0; i < 2; ++i) {
    const Shard held = experts.parameters()[i].held();
    CHECK(same_bits(held.value, slice(dense.parameters()[i].master(), held.slice)));
  }
}

TEST_CASE("shared-out Experts have the dense bits, with an idle expert and a rank with no token") {
  for (const ParallelSizes& sizes : {ParallelSizes{.data = 2, .expert = 2},
                                     {.data = 3, .expert = 3},
                                     {.data = 4, .expert = 2},
                                     {.data = 6, .expert = 6},
                                     {.tensor = 4},
                                     {.tensor = 2, .data = 4, .expert = 2}}) {
    on_ranks(sizes.tensor * sizes.data, [&](const Group& world) {
      check_experts<DataParallel>(world, sizes, DType::f32);
      check_experts<Zero1>(world, sizes, DType::bf16);
      check_experts<Zero3>(world, sizes, DType::f32);
    });
  }
}

// The same experts as gpt-oss stores them, with biases.
Experts interleaved(const Mixture& m, const ParallelGroups& groups, double bias_size) {
  const DType dtype = m.x.dtype();
  const Tensor in_turns = take(m.gate_up.master(), 1, Tensor({6}, {0, 3, 1, 4, 2, 5}, DType::i64));
  return {Parameter("gate_up", transpose(in_turns), {.dtype = dtype}),
          Parameter("down", transpose(m.down.master()), {.dtype = dtype}), groups,
          ExpertOptions{
              .layout = WeightLayout::in_out,
              .interleaved = true,
              .gate_up_bias = Parameter("up bias", noise({5, 6}, 6) * bias_size, {.dtype = dtype}),
              .down_bias = Parameter("down bias", noise({5, 4}, 7) * bias_size, {.dtype = dtype})}};
}

TEST_CASE("interleaved experts are the same experts, and their biases count once on any split") {
  const Mixture plain(DType::f32);
  CHECK(
      same_bits(interleaved(plain, {}, 0)(plain.x, plain.chosen, plain.weights).value(),
                Experts(plain.gate_up, plain.down)(plain.x, plain.chosen, plain.weights).value()));
  on_ranks(4, [](const Group& world) {
    const Mixture m(DType::bf16);
    const Experts dense = interleaved(m, {}, 1);
    const Experts split = interleaved(m, make_parallel_groups(world, {.tensor = 4}), 1);
    const Variable expected = dense(constant(m.x.value()), m.chosen, constant(m.weights.value()));
    const Variable y = split(m.x, m.chosen, m.weights);
    backward(expected, m.dy);
    backward(y, m.dy);
    CHECK(same_bits(y.value(), expected.value()));
    REQUIRE(split.parameters().size() == 4);
    for (std::size_t i = 0; i < 4; ++i) {
      const Parameter own = split.parameters()[i];
      CHECK(same_bits(own.grad(), slice(dense.parameters()[i].grad(), own.slice())));
    }
  });
  CHECK_REFUSES(Experts(plain.gate_up, plain.down, {},
                        ExpertOptions{.down_bias = Parameter("b", zeros({5, 3}))}),
                "must be [5, 4]");
}

TEST_CASE("Experts refuse weights, tokens and layouts that do not fit") {
  const Mixture m(DType::f32);
  const Experts experts(m.gate_up, m.down);
  CHECK_REFUSES(Experts(m.down, m.gate_up), "Experts");
  CHECK_REFUSES(experts(m.x, m.chosen + 1, m.weights), "Experts: expert");
  CHECK_REFUSES(experts(m.weights, m.chosen, m.weights), "needs x [..., 4]");
  on_ranks(3, [](const Group& world) {
    CHECK_REFUSES(make_parallel_groups(world, {.data = 3, .expert = 2}), "do not divide");
    const Mixture whole(DType::f32);
    const ParallelGroups groups = make_parallel_groups(world, {.data = 3, .expert = 3});
    CHECK_REFUSES(Experts::from_shards(whole.gate_up, whole.down, groups), "Experts");
  });
}

TEST_CASE("the balancing loss and its gradient follow the formula, over the counted tokens") {
  const Tensor chosen = Mixture(DType::f32).chosen;
  const Tensor counted({7}, {1, 1, 0, 1, 1, 0, 1}, DType::boolean);
  const Tensor counts({5}, {3, 1, 3, 0, 3}, DType::f64);
  const Variable wide(noise({7, 5}, 1, DType::f64));
  const Variable sums = sum(softmax(wide) * constant(cast(unsqueeze(counted, 1), DType::f64)), 0);
  const Variable expected = 5 * sum(constant(counts / 5) * (sums / 5));
  backward(expected * 0.25);

  const Variable logits(noise({7, 5}));
  BalancingLoss balancing(5);
  balancing.add(route(logits, chosen), counted);
  const BalancingLoss::Total total = balancing.total({}, 0.25);
  const Tensor dp = select(unsqueeze(counted, 1), total.gradient, 0);
  backward(route(logits, chosen, {.probability_gradient = dp}).weights, zeros({7, 2}));
  CHECK(relative_error(total.loss, expected.value()) < 1e-6);
  CHECK(relative_error(logits.grad(), wide.grad()) < 1e-5);

  CHECK(BalancingLoss(5).total().loss.item() == 0);
  CHECK_REFUSES(BalancingLoss(4).add(route(logits, chosen)), "is of 4 experts");
}

TEST_CASE("the balancing loss has the same bits however its tokens are shared out") {
  on_ranks(6, [](const Group& world) {
    const Tensor logits = noise({1500, 5}) * 8;
    const auto routing = [&](Range rows) {
      const Tensor some = slice(logits, 0, rows);
      return route(constant(some), choose_experts(some, 2));
    };
    BalancingLoss dense(5);
    dense.add(routing({0, 1500}));

    const ParallelGroups groups = make_parallel_groups(world, {.data = 3, .pipeline = 2});
    BalancingLoss mine(5);
    // Rank 5 adds nothing, and rank 0 enough to fold.
    const std::vector<std::int64_t> starts{0, 1400, 1403, 1450, 1450, 1500, 1500};
    const Range own{starts[world.rank()], starts[world.rank() + 1]};
    for (int i = 0; i < 3 && world.rank() != 5; ++i) {
      const Range part = balanced_range(own.size(), 3, i);
      mine.add(routing({own.begin + part.begin, own.begin + part.end}));
    }
    const BalancingLoss::Total total = mine.total({groups.data, groups.pipeline});
    CHECK(same_bits(total.loss, dense.total().loss));
    CHECK(same_bits(total.gradient, dense.total().gradient));
  });
}

}  // namespace
}  // namespace goldshard::test
