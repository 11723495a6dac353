// A mixture of experts. Inside, tensors are [B, T, slots, N]: a row for each of a token's experts.

#include <algorithm>
#include <cmath>
#include <numeric>

#include <goldshard/tensor/reductions.hpp>

#include "compare/replay/context.hpp"
#include "compare/replay/parts.hpp"
#include "core/indexing.hpp"
#include "core/text.hpp"

namespace goldshard::replay {
namespace {

using Indices = std::vector<std::int64_t>;

Tensor rows_at(const Tensor& x, const Indices& rows) {
  return take(x, 0, Tensor::from_vector({std::ssize(rows)}, rows));
}

// Calls `inner` for each expert, with its own `rows` of that input, and its matrix or its rows of
// the `other`. Given a matrix it returns rows, which are put back. Given rows it returns a matrix,
// and these are stacked. It gets its row of any bias too.
NamedTensors by_expert(const Function& inner, const OpCall& in, std::int64_t count,
                       const std::string& rows, const std::string& other) {
  const bool has_matrices = in[other].ndim() == 3;
  const std::vector<double> ids = in["experts"].to_vector();
  // Each begins with a row of zeros, so that an idle one is no special case.
  const auto padded = [](const Tensor& x) {
    return concatenate({zeros({1, x.size(-1)}), as_matrix(x)}, 0);
  };
  const Tensor a = padded(in[rows]);
  const Tensor b = has_matrices ? in[other] : padded(in[other]);
  std::vector<Indices> own(count, {0});
  for (std::int64_t i = 0; i < std::ssize(ids); ++i) {
    if (ids[i] >= 0 && ids[i] < static_cast<double>(count))
      own[std::llround(std::floor(ids[i]))].push_back(i + 1);
  }
  std::map<std::string, std::vector<Tensor>> parts;
  Indices places(ids.size() + 1);
  OpCall call = in;
  for (std::int64_t e = 0, next = 0; e < count; ++e) {
    call.inputs = {{rows, rows_at(a, own[e])},
                   {other, has_matrices ? as_matrix(slice(b, 0, {e, e + 1})) : rows_at(b, own[e])}};
    if (in.has("bias")) call.inputs["bias"] = reshape(slice(in["bias"], 0, {e, e + 1}), {-1});
    for (const auto& [name, y] : inner(call)) parts[name].push_back(y);
    for (const std::int64_t row : own[e]) places[row] = next++;
  }
  NamedTensors results;
  for (const auto& [name, all] : parts) {
    results[name] = has_matrices
                        ? reshape(rows_at(concatenate(all, 0), {places.begin() + 1, places.end()}),
                                  with_size(in[rows].shape(), -1, all[0].size(1)))
                        : stack(all, 0);
  }
  return results;
}

// x [B, T, slots, N] times each slot's weight.
Tensor weighted(const OpCall& in) {
  return times(in["x"], unsqueeze(in["weights"], -1));
}

class Mixture {
 public:
  Mixture(Step& step, const Site& site, const graph::Experts& op)
      : step_(step), call_(site.call), op_(op), routed_(route(step, site, op)) {
    Node copies = for_each_slot(site.inputs[0], [](const OpCall& in) { return in["x"]; });
    copies.mistakes.push_back(
        {cause::expert_weights, weighted_before, for_each_slot(0, weighted).run});
    copies_ = step.add(copies);
    const NodeId both = regrouped(linear(copies_, 0, Pass::forward, 1), Pass::forward);
    const Site halves{call_, {half(both, 0), half(both, 1)}};
    activated_ = op.clamp ? replay(step, halves, *op.clamp) : replay(step, halves, op.activation);
    results_ = linear(activated_.output, 1, Pass::forward, step.setting.feature_parts);
    if (const int tp = step.setting.layout.tp; tp > 1 && op.has_biases) {
      step.nodes[results_].add_mistake(
          cause::bias_per_rank,
          text("each of the ", tp, " tensor ranks adds the experts' bias before the reduce"),
          [tp](OpCall& in) { in.inputs["bias"] = times(in["bias"], tp); });
    }
  }

  [[nodiscard]] NodeId forward() const {
    Node node = total({{"x", results_}, {"weights", routed_.weights}, {"experts", routed_.experts}},
                      Over::slots, weighted);
    for (const char* claim : {"the experts' weights are left out", weighted_before}) {
      node.add_mistake(cause::expert_weights, claim, [](OpCall& in) {
        in.inputs["weights"] = cast(not_equal(in["weights"], 0), DType::f32);
      });
    }
    add_order_mistake(node, 1, "the experts' results are left in the experts' order");
    add_order_mistake(
        node, 2,
        "the experts' results are sorted again, instead of being put back in the tokens' order");
    node.role = Role::layer;
    return step_.add(node);
  }

  [[nodiscard]] NodeIds backward(NodeId dy) const {
    const NodeId dw =
        step_.add(total({{"x", results_}, {"dy", dy}}, Over::features,
                        [](const OpCall& in) { return times(in["x"], unsqueeze(in["dy"], 2)); }));
    const NodeId dresults = step_.add(for_each_slot(dy, weighted, step_.roundings(1)));
    set_gradient(1, dresults, activated_.output);
    const NodeIds halves = activated_.backward(linear(dresults, 1, Pass::backward, 1));
    const NodeId joined =
        step_.add(own_node({{"gate", halves[0]}, {"up", halves[1]}}, [](const OpCall& in) {
          return concatenate({in["gate"], in["up"]}, 3);
        }));
    const NodeId dboth = regrouped(joined, Pass::backward);
    set_gradient(0, dboth, copies_);
    const NodeId dcopies = linear(dboth, 0, Pass::backward, step_.setting.feature_parts);
    const NodeId dx =
        step_.add(total({{"x", dcopies}}, Over::slots, [](const OpCall& in) { return in["x"]; }));
    return {dx, routed_.backward(dw)};
  }

 private:
  enum class Pass { forward, backward };
  enum class Over { slots, features };

  static constexpr const char* weighted_before =
      "the weights are applied before the experts, and not after them";

  // `compute` gets a copy of x [B, T, N] for each slot, and the slots' weights.
  [[nodiscard]] Node for_each_slot(NodeId x, const Compute& compute,
                                   const Stddev& stddev = {}) const {
    const auto of_copies = [=](OpCall in) {
      const Tensor one = unsqueeze(in["x"], 2);
      in.inputs["x"] = floats(one, with_size(one.shape(), 2, in["weights"].size(2)));
      return compute(in);
    };
    return own_node({{"x", x}, {"weights", routed_.weights}}, of_copies, stddev);
  }

  [[nodiscard]] NodeId half(NodeId both, int which) const {
    return step_.add(moved(
        both, [=](const Tensor& x) { return slice(x, 3, balanced_range(x.size(3), 2, which)); }));
  }

  // From a gate and an up that take turns to their halves, and in backward the other way.
  [[nodiscard]] NodeId regrouped(NodeId both, Pass pass) const {
    if (!op_.is_interleaved) return both;
    Node node = moved(both, [=](const Tensor& x) {
      const std::int64_t width = x.size(3) / 2;
      const Shape grid = pass == Pass::forward ? Shape{-1, width, 2} : Shape{-1, 2, width};
      return reshape(transpose(reshape(x, grid)), x.shape());
    });
    node.mistakes.push_back(own_mistake(cause::permuted,
                                        "gate and up are taken as halves, and not in turns",
                                        [](const OpCall& in) { return in["x"]; }));
    return step_.add(node);
  }

  [[nodiscard]] bool is_in_out() const { return op_.layout == WeightLayout::in_out; }

  [[nodiscard]] Node for_each_expert(Node product, const char* rows, const char* other) const {
    product.inputs["experts"] = routed_.experts;
    return wrapped(product,
                   [=, count = step_.model.experts](const Function& inner, const OpCall& in) {
                     return by_expert(inner, in, count, rows, other);
                   });
  }

  [[nodiscard]] NodeId linear(NodeId x, int weight, Pass pass, std::int64_t parts) const {
    const auto prepare = [transposes = (pass == Pass::forward) != is_in_out()](OpCall& in) {
      if (transposes) in.inputs["b"] = transpose(in["b"]);
    };
    Inputs inputs{{"a", x}, {"b", step_.weight(call_, weight)}};
    if (op_.has_biases && pass == Pass::forward) inputs["bias"] = step_.weight(call_, weight + 2);
    return step_.add(for_each_expert(
        step_.entry("matmul", inputs, {.prepare = prepare, .parts = parts}), "a", "b"));
  }

  // Slots may be added one at a time.
  [[nodiscard]] Node total(Inputs inputs, Over over, const Compute& terms) const {
    const auto prepare = [=](OpCall& in) {
      in.inputs = {{"x", over == Over::slots ? transpose(terms(in)) : terms(in)}};
    };
    const std::int64_t parts = over == Over::slots ? op_.per_token : step_.setting.feature_parts;
    return step_.entry("sum", std::move(inputs), {.prepare = prepare, .parts = parts});
  }

  // A rank sorts its tokens' slots by expert to send them. Here that is done so often, and never
  // undone.
  void add_order_mistake(Node& node, int sorts, const char* claim) const {
    node.add_mistake(cause::permuted, claim, [=, count = op_.per_token](OpCall& in) {
      const std::vector<double> ids = in["experts"].to_vector();
      const DumpedRank& rank = in.placement.rank;
      Indices own;
      const Slice slots =
          tokens_of(rank.layout, rank.rank, in["experts"].shape()).with(2, Range{0, count});
      for_each_element(slots, [&](std::int64_t, std::int64_t slot) { own.push_back(slot); });
      Indices sorted = own;
      std::stable_sort(sorted.begin(), sorted.end(),
                       [&](auto a, auto b) { return ids[a] < ids[b]; });
      Indices from(ids.size());
      std::iota(from.begin(), from.end(), 0);
      for (std::size_t i = 0; i < own.size(); ++i) from[own[i]] = sorted[i];
      for (int i = 0; i < sorts; ++i)
        in.inputs["x"] = reshape(rows_at(as_matrix(in["x"]), from), in["x"].shape());
    });
  }

  void set_gradient(int weight, NodeId dy, NodeId x) const {
    const std::int64_t parts = step_.setting.token_parts;
    const auto set = [&](int index, Node node) {
      if (step_.setting.layout.ep > 1) add_group_mistakes(node);
      step_.set_gradient(call_, index, step_.add(node));
    };
    const Inputs inputs{{upstream_name, dy}, {"x", x}};
    set(weight,
        for_each_expert(weight_gradient(step_, inputs, parts, is_in_out()), upstream_name, "x"));
    if (!op_.has_biases) return;
    set(weight + 2, for_each_expert(bias_gradient(step_, dy), upstream_name, upstream_name));
  }

  static void add_group_mistakes(Node& node) {
    // From the tokens that reach this rank's experts.
    const auto keep_arrivals = [](OpCall& in) {
      const auto& [layout, rank, locate] = in.placement.rank;
      Tensor arrives = zeros({in[upstream_name].size(0), in[upstream_name].size(1), 1, 1});
      for (int index = 0; index < layout.ep; ++index) {
        const int peer = rank + (index - layout.expert_index(rank)) * layout.tp;
        arrives = arrives + only_tokens_of(ones(arrives.shape()), layout, peer);
      }
      in.inputs[upstream_name] = times(in[upstream_name], arrives);
    };
    const Function own =
        node.add_mistake(cause::missing_reduce,
                         "an expert's gradient is not reduced over the ranks that hold that expert",
                         keep_arrivals)
            .outcome;
    const auto add = [&](const std::string& group, const Function& gradient) {
      for (const bool averages : {false, true}) {
        node.mistakes.push_back(own_mistake(
            cause::wrong_group,
            text("an expert's gradient is ", averages ? "averaged" : "summed", " over ", group,
                 ", which hold other experts"),
            [=](const OpCall& in) {
              const int ranks = in.placement.rank.layout.ep;
              return times(mixed_up(gradient(in).at("out"), ranks), averages ? 1.0 / ranks : 1);
            }));
      }
    };
    add("all data-parallel ranks", node.run);
    add("the expert-parallel ranks", own);
  }

  // Each rank's n-th expert gets the sum of every rank's n-th.
  [[nodiscard]] static Tensor mixed_up(const Tensor& gradient, int ranks) {
    const std::int64_t count = gradient.size(0);
    std::vector<double> places;
    for (const std::int64_t size : balanced_sizes(count, ranks)) {
      for (std::int64_t place = 0; place < size; ++place)
        places.push_back(static_cast<double>(place));
    }
    const Tensor meets =
        cast(equal(Tensor({count, 1}, places), Tensor({count}, places)), DType::f32);
    return reshape(matmul(meets, reshape(gradient, {count, -1})), gradient.shape());
  }

  Step& step_;
  const graph::Call& call_;
  const graph::Experts& op_;
  Routed routed_;
  NodeId copies_;
  Replayed activated_;
  NodeId results_;
};

}  // namespace

Replayed replay(Step& step, const Site& site, const graph::Experts& op) {
  const Mixture mixture(step, site, op);
  return {mixture.forward(), [=](NodeId dy) { return mixture.backward(dy); }};
}

}  // namespace goldshard::replay
