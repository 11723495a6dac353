// A small transformer that trains under the layout below, and checks itself against the dense run.
#include <cmath>
#include <cstdint>
#include <iostream>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <goldshard/goldshard.hpp>

#include "claim.hpp"

using namespace goldshard;

struct Layout {
  ParallelSizes sizes = {};
  int micro_batches = 1;
  Schedule schedule = Schedule::gpipe;
  bool recompute = false;
};

// Change these. No size needs to divide anything, but `expert` must divide data · context.
constexpr Layout chosen{.sizes = {.tensor = 2, .data = 1, .pipeline = 2, .context = 2, .expert = 2},
                        .micro_batches = 2,
                        .schedule = Schedule::one_forward_one_backward,
                        .recompute = true};
using Strategy = Zero3;  // Or DataParallel, Zero1 or Zero2.

// The model and its batches. These change the result, in both runs alike.
constexpr DType dtype = DType::f32;
constexpr std::int64_t vocabulary = 11, heads = 3, head_size = 4, width = heads * head_size;
constexpr std::int64_t blocks = 2, expert_count = 4, expert_width = 16;
constexpr std::int64_t batch = 6, length = 9;
constexpr int steps = 5;

// Each rank makes a dense layer, from its name, and keeps its own part.
Linear dense_layer(const std::string& name, std::int64_t in, std::int64_t out) {
  return {name, in, out, {.dtype = dtype, .bias = false}};
}
Parameter gain(const std::string& name) {
  return {name, ones({width}), {.dtype = dtype}};
}
Parameter expert_weights(const std::string& name, std::int64_t in, std::int64_t out) {
  return {name, normal({expert_count, out, in}, {.name = name}) / std::sqrt(in), {.dtype = dtype}};
}

// Attention, and then a mixture of experts in the place of an MLP.
class Block {
 public:
  Block(const std::string& name, const ParallelGroups& groups)
      : context_(length, groups.context),
        norm1_(gain(name + ".norm1")),
        norm2_(gain(name + ".norm2")),
        q_(dense_layer(name + ".q", width, width), groups.tensor, {by_heads()}),
        k_(dense_layer(name + ".k", width, width), groups.tensor, {by_heads()}),
        v_(dense_layer(name + ".v", width, width), groups.tensor, {by_heads()}),
        out_(dense_layer(name + ".out", width, width), groups.tensor, {by_heads()}),
        router_(dense_layer(name + ".router", width, expert_count)),
        experts_(expert_weights(name + ".gate_up", width, 2 * expert_width),
                 expert_weights(name + ".down", expert_width, width), groups) {}

  // x is [B, T, width], with this rank's samples and positions.
  Variable operator()(const Variable& x) const {
    const Gathered whole(parameters());
    const Variable y = x + attend(rms_norm(x, norm1_));
    return y + mix(rms_norm(y, norm2_));
  }

  [[nodiscard]] Parameters parameters() const {
    return Parameters{norm1_, norm2_} + q_.parameters() + k_.parameters() + v_.parameters() +
           out_.parameters() + router_.parameters() + experts_.parameters();
  }

 private:
  static Sharding by_heads() { return {.split = Split::balanced, .unit = head_size}; }

  [[nodiscard]] Variable attend(const Variable& x) const {
    const Variable q = q_(x);  // [B, T, this rank's heads · head_size]
    const Shape apart{q.shape()[0], q.shape()[1], q.shape()[2] / head_size, head_size};
    const RotaryOptions places{.positions = context_.own(reshape(arange(length), {1, length}))};
    const Tensor angles = rotary_frequencies(head_size);
    const Variable queries = rotary(reshape(q, apart), angles, places);
    const Variable keys = rotary(reshape(k_(x), apart), angles, places);
    return out_(reshape(context_.attention(queries, keys, reshape(v_(x), apart)), q.shape()));
  }

  [[nodiscard]] Variable mix(const Variable& x) const {
    const Variable logits = router_(x);
    const Routing routing = route(logits, choose_experts(logits.value(), 2));
    return experts_(x, routing.experts, routing.weights);
  }

  ContextSplit context_;
  Parameter norm1_, norm2_;
  ColumnParallelLinear q_, k_, v_;
  RowParallelLinear out_;
  Linear router_;
  Experts experts_;
};

// One pipeline stage: some blocks, after the embedding in the first and before the loss in the
// last.
class Stage {
 public:
  Stage(const ParallelGroups& groups, bool recompute)
      : tensor_(groups.tensor),
        recompute_(recompute),
        is_first_(groups.pipeline.is_main()),
        is_last_(groups.pipeline.rank() + 1 == groups.pipeline.size()),
        embed_(Embedding("embed", vocabulary, width, {.dtype = dtype}), tensor_, {Split::balanced}),
        norm_(gain("norm")),
        head_(dense_layer("head", width, vocabulary), tensor_, {{Split::balanced}}) {
    const Range own = balanced_range(blocks, groups.pipeline.size(), groups.pipeline.rank());
    for (std::int64_t i = own.begin; i < own.end; ++i)
      blocks_.emplace_back("block" + std::to_string(i), groups);
  }

  Variable operator()(const std::optional<Variable>& received, const Tensor& ids,
                      const Tensor& labels) const {
    const Gathered whole(ends());
    Variable x = received ? *received : embed_(ids);
    for (const Block& block : blocks_) x = recompute_ ? recompute(block, x) : block(x);
    return is_last_ ? vocab_parallel_cross_entropy(head_(rms_norm(x, norm_)), labels, tensor_) : x;
  }

  [[nodiscard]] Parameters parameters() const {
    Parameters all = ends();
    for (const Block& block : blocks_) all = all + block.parameters();
    return all;
  }

 private:
  [[nodiscard]] Parameters ends() const {
    return (is_first_ ? embed_.parameters() : Parameters{}) +
           (is_last_ ? Parameters{norm_} + head_.parameters() : Parameters{});
  }

  Group tensor_;
  bool recompute_, is_first_, is_last_;
  VocabParallelEmbedding embed_;
  std::vector<Block> blocks_;
  Parameter norm_;
  ColumnParallelLinear head_;
};

// The task is to count: each row starts somewhere, and wraps round at the end of the vocabulary.
Tensor counting(int step) {
  const Tensor numbers = random_integers({batch, 1}, vocabulary, {.name = "starts", .step = step}) +
                         arange(length + 1);
  return numbers - numbers / vocabulary * vocabulary;
}

struct Outcome {
  Tensor losses;  // Of each step. Only the last stage knows them.
  std::map<std::string, Shard> weights;
};

// What every rank runs. With a world of one, this is the dense run.
Outcome train(const Group& world, const Layout& layout) {
  const ParallelGroups groups = make_parallel_groups(world, layout.sizes);
  const ContextSplit context(length, groups.context);
  const Stage stage(groups, layout.recompute);
  Strategy optimizer(stage.parameters(), groups, AdamW{.lr = 0.03}, {.max_grad_norm = 1});
  const Range mine = balanced_range(batch, groups.samples.size(), groups.samples.rank());
  std::vector<Tensor> losses;
  for (int step = 0; step < steps; ++step) {
    const std::vector<Tensor> rows =
        split(slice(counting(step), 0, mine), 0, balanced_sizes(mine.size(), layout.micro_batches));
    const auto forward = [&](int m, const std::optional<Variable>& received) {
      return stage(received, context.own(slice(rows[m], 1, {0, length})),
                   context.own(slice(rows[m], 1, {1, length + 1})));  // Shift, and then cut.
    };
    const PipelineOptions options{.micro_batches = layout.micro_batches,
                                  .loss_gradient = 1.0 / (batch * length),
                                  .schedule = layout.schedule};
    Sum loss = Sum::zero({});
    for (const Tensor& each : run_pipeline(groups.pipeline, forward, options))
      loss += Sum::over(each, {0, 1});
    losses.push_back(loss.partial_over(groups.data).round(DType::f32, {.divisor = batch * length}));
    optimizer.step();
  }

  Outcome outcome{stack(losses), {}};
  for (const Parameter& weight : stage.parameters()) outcome.weights[weight.name()] = weight.held();
  return outcome;
}

int main() {
  const Outcome dense = train(Group(), Layout{});
  const ParallelSizes& sizes = chosen.sizes;
  const int count = sizes.tensor * sizes.data * sizes.pipeline * sizes.context;
  const std::vector<Outcome> ranks =
      run_ranks(count, [](const Group& world) { return train(world, chosen); });

  std::int64_t weights = 0;
  std::int64_t differing = 0;
  for (const auto& [name, whole] : dense.weights) {
    std::vector<Shard> parts;
    for (const Outcome& rank : ranks) {
      if (rank.weights.contains(name)) parts.push_back(rank.weights.at(name));
    }
    weights += whole.value.numel();
    differing += same_bits(assemble(parts), whole.value).differing;
  }
  std::cout << "dense:   " << dense.losses << '\n'
            << count << " ranks: " << ranks.back().losses << '\n'
            << differing << " of " << weights << " weights differ\n";
  const std::vector<double> losses = dense.losses.to_vector();
  claim("the model learns", losses.back() < losses.front() / 2);
  claim("every loss has the dense bits", same_bits(ranks.back().losses, dense.losses));
  claim("so has every weight", differing == 0);
}
