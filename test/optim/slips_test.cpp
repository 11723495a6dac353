// Slips that would give other weights than the dense run, each beside its correct form.

#include <cmath>
#include <functional>

#include <goldshard/goldshard.hpp>

#include "support/checks.hpp"

namespace goldshard::test {
namespace {

using doctest::Contains;
using Program = std::function<Shard(const Group&)>;

void check_dense(int ranks, const Program& program) {
  const Tensor dense = program(Group()).value;
  for (const bool strict : {false, true}) {
    CAPTURE(strict);
    for (const Shard& rank : run_ranks(ranks, program, {.strict = strict}))
      CHECK(same_bits(rank.value, slice(dense, rank.slice)));
  }
}

// `program(group, true)` makes a slip, which only a split run minds.
void check_slip(int ranks, const char* words,
                const std::function<Shard(const Group&, bool)>& program) {
  INFO(std::string(words));
  check_dense(ranks, [&](const Group& g) { return program(g, false); });
  CHECK_NOTHROW(program(Group(), true));
  CHECK_THROWS_WITH_AS(run_ranks(ranks, [&](const Group& g) { return program(g, true); }),
                       Contains(words), Error);
}

Slice own_rows(const Shape& shape, const Group& g) {
  return Slice(shape).with(0, balanced_range(shape[0], g.size(), g.rank()));
}

Variable samples(const Group& g) {
  return constant(normal(own_rows({12, 4}, g), {.name = "x"}));
}

Shard stepped(Optimizer&& optimizer, const Parameter& weight, const StepOptions& options = {}) {
  (void)optimizer.step(options);
  return weight.held();
}

TEST_CASE("the optimizer of experts needs the ranks that hold the same ones") {
  for (const int expert_ranks : {1, 2}) {
    const auto train = [=](const Group& world, const auto& make_optimizer) {
      const ParallelGroups g = make_parallel_groups(
          world, {.data = world.size(), .expert = world.size() > 1 ? expert_ranks : 1});
      const Experts layer(Parameter("up", normal({4, 6, 4}, {1})),
                          Parameter("down", normal({4, 4, 3}, {2})), g);
      Optimizer optimizer = make_optimizer(layer.parameters(), g);
      const Variable x = samples(world);
      const Routing routing = route(x, choose_experts(x.value(), 2));
      backward(sum(layer(x, routing.experts, routing.weights)));
      return stepped(std::move(optimizer), layer.parameters()[0]);
    };
    check_slip(4, "nothing adds their terms", [&](const Group& world, bool slips) {
      return train(world, [=](const Parameters& all, const ParallelGroups& g) {
        return slips ? Optimizer(all, Sgd{}) : Zero1(all, g, Sgd{});
      });
    });
    if (expert_ranks == 1) continue;
    check_slip(4, "two axes of data", [&](const Group& world, bool slips) {
      return train(world, [=](const Parameters& all, ParallelGroups g) {
        if (slips) g.expert_data = Group();
        return DataParallel(all, g, Sgd{});
      });
    });
  }
}

enum class Slip { none, plain_optimizer, samples_group, mask, positions, scales };

// Attention with one projection for q, k and v, of which only `trained` is updated.
Shard attend(const Group& world, int data, Slip slip, const std::string& trained = "qkv") {
  if (world.size() == 1) data = 1;
  const ParallelGroups g =
      make_parallel_groups(world, {.data = data, .context = world.size() / data});
  const ContextSplit context(12, g.context);
  const Slice mine = own_rows({2, 12, 4}, g.samples).with(1, context.positions());
  const std::int64_t rows = mine.local_shape()[0];
  const Linear qkv("qkv", 4, 12);
  const LowPrecision fp8{.format = LinearFormat::fp8,
                         .context = slip == Slip::scales ? std::nullopt : std::optional(context)};
  const ColumnParallelLinear out(Linear("out", 4, 4), g.tensor, {.precision = fp8});
  const Parameters weights = trained == "qkv" ? qkv.parameters() : out.parameters();
  Optimizer optimizer =
      slip == Slip::plain_optimizer
          ? Optimizer(weights, Sgd{})
          : Zero1(weights, slip == Slip::samples_group ? g.samples : g.data, Sgd{});

  Variable fused = qkv(constant(normal(mine, {.name = "x"})));
  if (trained != "qkv" && slip != Slip::scales) fused = constant(fused.value());
  const std::vector<Variable> parts = split(unsqueeze(fused, 2), 3, {4, 4, 4});
  RotaryOptions places;
  if (slip != Slip::positions) places.positions = context.own(unsqueeze(arange(12), 0));
  AttentionOptions options{.dropout = {0.5, {.name = "mask"}}};
  if (data > 1 && slip != Slip::mask)
    options.dropout.slice = own_rows({2, 1, 12, 12}, g.samples).with(2, context.positions());
  const Variable y = context.attention(rotary(parts[0], rotary_frequencies(4), places), parts[1],
                                       parts[2], options);
  backward(sum(tanh(out(reshape(y, {rows, mine.local_shape()[1], 4})))));
  return stepped(std::move(optimizer), weights[0]);
}

TEST_CASE("context parallelism takes a fused projection, and places attention's dropout") {
  for (const int ranks : {2, 3, 7})
    check_dense(ranks, [](const Group& g) { return attend(g, 1, Slip::none); });
}

TEST_CASE("context parallelism refuses whatever takes a rank's positions for all") {
  const auto check = [](Slip slip, const char* words, const char* trained) {
    check_slip(4, words, [=](const Group& g, bool slips) {
      return attend(g, 2, slips ? slip : Slip::none, trained);
    });
  };
  for (const char* trained : {"qkv", "out"}) {
    check(Slip::plain_optimizer, "nothing adds their terms", trained);
    check(Slip::samples_group, "nothing adds their terms", trained);
    check(Slip::mask, "DropoutOptions::slice", trained);
    check(Slip::positions, "RotaryOptions::positions", trained);
  }
  check(Slip::scales, "give LowPrecision the context", "out");
}

TEST_CASE("dropout on a rank's samples or features needs their slice") {
  check_slip(3, "DropoutOptions::slice", [](const Group& g, bool slips) {
    const Linear layer("layer", 4, 4);
    DataParallel optimizer(layer.parameters(), g, Sgd{});
    DropoutOptions options{0.5};
    if (!slips) options.slice = own_rows({12, 4}, g);
    backward(sum(layer(dropout(samples(g), options))));
    return stepped(std::move(optimizer), layer.weight());
  });
  check_slip(3, "DropoutOptions::slice", [](const Group& g, bool slips) {
    const ColumnParallelLinear layer(Linear("layer", 4, 6), g);
    DropoutOptions options{0.5};
    if (!slips) options.slice = Slice({12, 6}).with(1, shard_ranges(6, g));
    backward(sum(dropout(layer(dropout(samples(Group()), {0.5})), options)));
    return stepped(Optimizer(layer.parameters(), Sgd{}), layer.local().weight());
  });
}

TEST_CASE("a term that all ranks compute alike is not added once for each") {
  for (const bool is_summed : {true, false}) {
    const auto train = [=](const Group& g, EqualTerms equal,
                           const std::function<Variable(const Variable&)>& loss) {
      const Parameter w("w", ones({4}),
                        {.summed_over = {is_summed ? g : Group()}, .equal_terms = equal});
      Optimizer optimizer({w}, Sgd{.lr = 1});
      backward(loss(is_summed ? w : copy_to_region(w, g, equal)));
      return stepped(std::move(optimizer), w);
    };
    check_slip(3, "EqualTerms::add", [=](const Group& g, bool slips) {
      return train(g, EqualTerms::error,
                   [&](const Variable& w) { return sum(w * samples(slips ? Group() : g)); });
    });
    check_slip(3, "EqualTerms::add", [=](const Group& g, bool slips) {  // The loss is added up too.
      return train(g, EqualTerms::error,
                   [&](const Variable& w) { return sum(w * samples(slips ? Group() : g), g); });
    });
    check_slip(3, "EqualTerms::add", [=](const Group& g, bool slips) {  // A penalty.
      return train(g, EqualTerms::error, [&](const Variable& w) {
        return slips || g.is_main() ? sum(w * samples(g)) + sum(w * w) : sum(w * samples(g));
      });
    });
    check_slip(3, "EqualTerms::add", [=](const Group& g, bool slips) {  // Samples that are equal.
      return train(g, slips ? EqualTerms::error : EqualTerms::add, [&](const Variable& w) {
        return sum(w * constant(ones({6 / g.size(), 4})));
      });
    });

    const auto weights_after =
        [=](const std::function<Variable(const Variable&, const Group&)>& loss) {
          return run_ranks(2, [&](const Group& g) {
            return train(g, EqualTerms::error, [&](const Variable& w) { return loss(w, g); }).value;
          })[1];
        };
    CHECK(same_bits(weights_after([](auto& w, auto&) { return 0 * sum(w); }), ones({4})));
    CHECK(same_bits(weights_after([](auto& w, auto&) {
                      return sum(w * constant(ones({0, 4})));
                    }),
                    ones({4})));
    CHECK(std::isnan(sum(weights_after([](auto& w, auto&) { return sum(w * NAN); })).item()));
    CHECK(same_bits(
        weights_after([](auto& w, auto& g) { return sum(slice(w, 0, shard_ranges(4, g)[0])); }),
        zeros({4})));
  }
}

TEST_CASE("a replica that meets a shard needs a copy, whoever asks for its gradient") {
  const auto loss = [](const Variable& x, const Group& g, bool slips) {
    return sum(
        linear(slips ? x : copy_to_region(x, g), shard_of(Parameter("w", ones({6, 2})), g, 0)));
  };
  const char* words = "put a copy_to_region in between";
  check_slip(2, words, [=](const Group& g, bool slips) {
    const Parameter x("x", ones({1, 2}));
    Optimizer optimizer({x}, Sgd{});
    backward(loss(tanh(x), g, slips));
    return stepped(std::move(optimizer), x);
  });
  check_slip(2, words, [=](const Group& g, bool slips) {
    const Parameter x("x", ones({1, 2}));
    backward(loss(x, g, slips));
    return stepped(Optimizer({x}, Sgd{}), x);
  });
  check_slip(4, words, [=](const Group& g, bool slips) {
    const Variable x(ones({1, 2}));
    backward(loss(x, g, slips));
    return Shard{x.grad(), Slice({1, 2})};
  });
}

TEST_CASE("what has left a region needs a copy before the ranks split it again") {
  for (const bool gathers : {true, false}) {
    check_slip(2, "put a copy_to_region before it", [=](const Group& g, bool slips) {
      const Parameter w = shard_of(Parameter("w", normal({4}, {})), g, 0);
      Optimizer optimizer({w}, Sgd{});
      Variable whole = gathers ? gather_from_region(tanh(w), g, 0) : sum(w, g);
      if (!slips) whole = copy_to_region(whole, g);
      backward(sum(whole * samples(g)));
      return stepped(std::move(optimizer), w);
    });
  }
}

TEST_CASE("a rank may use its own part of a gathered tensor, or give a constant to a reduction") {
  check_dense(2, [](const Group& g) {
    const Parameter w = shard_of(Parameter("w", normal({4}, {})), g, 0);
    backward(sum(exp(slice(gather_from_region(tanh(w), g, 0), 0, shard_ranges(4, g)[0]))));
    return Shard{w.grad(), w.slice()};
  });
  const auto from_one_rank = [](const Group& g) {
    const Variable x(ones({}));
    const Variable total = reduce_from_region(g.is_main() ? x * 3 : constant(zeros({})), g);
    if (g.is_main()) backward(total);
    return x.grad().item();
  };
  CHECK(run_ranks(2, from_one_rank) == std::vector<double>{3, 0});
}

TEST_CASE("local weights need a group that is known to add them or not") {
  for (const bool is_summed : {true, false}) {
    check_slip(2, "ParallelGroups{.data = group}", [=](const Group& g, bool slips) {
      const bool copies = slips && !is_summed;
      const Parameter w("w", ones({4}), {.summed_over = {copies ? Group() : g}});
      Optimizer optimizer({w}, {.data = slips ? Group() : g}, Sgd{});
      backward(sum((copies ? copy_to_region(w, g) : w) * samples(g)));
      return stepped(std::move(optimizer), w, {.local_weight = 12 / g.size()});
    });
  }
  check_dense(2, [](const Group& g) {  // The layer knows.
    const ColumnParallelLinear layer(Linear("layer", 4, 6), g);
    backward(sum(layer(samples(Group()))));
    return stepped(Optimizer(layer.parameters(), Sgd{}), layer.local().weight(),
                   {.local_weight = 12});
  });
}

TEST_CASE("replicas must start from the same values") {
  const auto start = [](const Group& g, bool slips) { return full({4}, slips ? g.rank() : 0); };
  check_slip(2, "different values", [=](const Group& g, bool slips) {
    const Linear dense(Parameter("w", ones({4, 4})), Parameter("b", start(g, slips)));
    const RowParallelLinear row(dense, g, {.input = RowInput::whole});
    backward(sum(row(samples(Group()))));
    return stepped(Optimizer(row.parameters(), Sgd{}), row.parameters()[1]);
  });
  check_slip(2, "different values", [=](const Group& g, bool slips) {
    const Parameter w("w", start(g, slips), {.summed_over = {g}});
    backward(sum(w * samples(g)));
    return stepped(Optimizer({w}, Sgd{}), w);
  });
  check_slip(2, "different values", [=](const Group& g, bool slips) {
    const Variable x(start(g, slips));
    backward(sum(copy_to_region(x, g) * samples(g)));
    return Shard{x.grad(), Slice({4})};
  });
  check_slip(2, "assign the same values", [=](const Group& g, bool slips) {
    const Parameter w("w", ones({4}));
    DataParallel optimizer({w}, g, Sgd{});
    w.assign(start(g, slips));
    backward(sum(w * samples(g)));
    return stepped(std::move(optimizer), w);
  });
}

TEST_CASE("the optimizer of a pipeline stage needs the other stages for its norm") {
  check_slip(2, "ParallelGroups{.pipeline = group}", [](const Group& g, bool slips) {
    const Linear first("first", 4, 4);
    const Linear last("last", 4, 4);
    const bool is_last = g.rank() + 1 == g.size();
    Optimizer optimizer((g.is_main() ? first.parameters() : Parameters{}) +
                            (is_last ? last.parameters() : Parameters{}),
                        {.pipeline = slips ? Group() : g}, Sgd{}, {.max_grad_norm = 0.1});
    run_pipeline(g, [&](int, const std::optional<Variable>& input) {
      const Variable x = input ? *input : recompute(first, samples(Group()));
      return is_last ? recompute(last, x) : x;
    });
    return Shard{full({}, optimizer.step().grad_norm), {}};
  });
}

TEST_CASE("tensor ranks must pass the same ids and labels") {
  check_slip(2, "the ids differ", [](const Group& g, bool slips) {
    const VocabParallelEmbedding table(Embedding("table", 6, 2), g);
    return Shard{table(arange(3) + (slips ? g.rank() : 0)).value(), Slice({3, 2})};
  });
  check_slip(2, "the labels differ", [](const Group& g, bool slips) {
    const Variable logits(normal(Slice({3, 6}).with(1, shard_ranges(6, g)), {}));
    const Tensor labels = arange(3) + (slips ? g.rank() : 0);
    return Shard{vocab_parallel_cross_entropy(logits, labels, g).value(), Slice({3})};
  });
}

TEST_CASE("sums and means over a split axis have the dense value and gradient") {
  using Op = Variable (*)(const Variable&, const Group&);
  const std::vector<std::pair<Op, Variable (*)(const Variable&)>> pairs{
      {sum, sum},
      {mean, mean},
      {[](auto& x, auto& g) { return sum(x, 0, g); }, [](auto& x) { return sum(x, 0); }},
      {[](auto& x, auto& g) { return mean(x, -2, g); }, [](auto& x) { return mean(x, 0); }}};
  for (const auto& ops : pairs) {
    for (const DType dtype : {DType::f32, DType::bf16}) {
      const Variable all(cast(normal({5, 3}, {}), dtype));
      const Variable dense = ops.second(all);
      backward(sum(sin(dense)));
      const auto program = [&](const Group& g) {
        const Variable x(slice(all.value(), own_rows({5, 3}, g)));
        const Variable y = ops.first(x, g);
        backward(sum(sin(y)));
        return std::pair{y.value(), Shard{x.grad(), own_rows({5, 3}, g)}};
      };
      for (const int ranks : {1, 2, 7}) {
        for (const auto& [y, dx] : run_ranks(ranks, program, {.strict = true})) {
          CHECK(same_bits(y, dense.value()));
          CHECK(same_bits(dx.value, slice(all.grad(), dx.slice)));
        }
      }
    }
  }
  CHECK_REFUSES(mean(Variable(ones({0})), Group()), "no rank has an element");
}

TEST_CASE("an option that would have no effect is refused") {
  const auto on_two = [](const std::function<void(const Group&)>& program) {
    run_ranks(2, program);
  };
  const Parameter w("w", ones({4, 4}));
  CHECK_REFUSES(on_two([](const Group& g) { Optimizer({}, {.data = g}, Sgd{}, {.root = 1}); }),
                "have a root");
  CHECK_REFUSES(on_two([](const Group& g) { Optimizer({}, {.context = g}, Sgd{}); }),
                "data must hold");
  CHECK_REFUSES(on_two([](const Group& g) { Optimizer({}, {.tensor = g, .data = g}, Sgd{}); }),
                "must cross");
  CHECK_REFUSES(on_two([&](const Group& g) {
                  (void)ColumnParallelLinear::from_shards(Linear(shard_of(w, g, 0)), g,
                                                          {.sharding = {.fused = {2, 2}}});
                }),
                "from_shards cuts nothing");
  CHECK_REFUSES(on_two([](const Group& g) {
                  (void)shard_of(Parameter("w", ones({2}), {.summed_over = {g}}), g, 0);
                }),
                "both split_over and summed_over");
  CHECK_REFUSES(on_two([](const Group& g) {
                  (void)VocabParallelEmbedding(
                      Embedding("table", 4, 2), g,
                      {.algorithm = Algorithm::vendor, .sequence_axis = 0})(arange(2));
                }),
                "vendor");
  const Variable x(ones({1, 2, 1, 2}));
  CHECK_REFUSES(ContextSplit(2, Group()).attention(x, x, x, {.query_places = {{0, 1}}}),
                "leave out query_places");
}

TEST_CASE("experts start from the root's weights too") {
  const auto start = [](const Group& world) {
    const ParallelGroups g = make_parallel_groups(world, {.data = 4, .expert = 2});
    const Parameter w = shard_of(Parameter("w", full({2}, world.rank())), g.expert, 0);
    const DataParallel optimizer({w}, g, Sgd{}, {.root = 3});
    return w.master().item();
  };
  CHECK(run_ranks(4, start) == std::vector<double>{2, 3, 2, 3});
}

}  // namespace
}  // namespace goldshard::test
