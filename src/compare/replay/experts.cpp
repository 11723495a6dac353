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

// Of {a, b, experts}: calls `f` with each expert's rows of a, and its rows or its matrix of b.
// Given rows it returns a matrix, and these are stacked. Given a matrix it returns rows, which are
// put back.
Tensor by_expert(const Values& in, std::int64_t count,
                 const std::function<Tensor(const Values&)>& f) {
  const bool has_matrices = in[1].ndim() == 3;
  const std::vector<double> ids = in[2].to_vector();
  // Each begins with a row of zeros, so that an idle one is no special case.
  const auto padded = [](const Tensor& x) {
    return concatenate({zeros({1, x.size(-1)}), as_matrix(x)}, 0);
  };
  const Tensor a = padded(in[0]);
  const Tensor b = has_matrices ? in[1] : padded(in[1]);
  std::vector<Indices> rows(count, {0});
  for (std::int64_t i = 0; i < std::ssize(ids); ++i) {
    if (ids[i] >= 0 && ids[i] < static_cast<double>(count))
      rows[std::llround(std::floor(ids[i]))].push_back(i + 1);
  }
  Values results;
  Indices places(ids.size() + 1);
  for (std::int64_t e = 0, next = 0; e < count; ++e) {
    const Tensor matrix = has_matrices ? as_matrix(slice(b, 0, {e, e + 1})) : rows_at(b, rows[e]);
    results.push_back(f({rows_at(a, rows[e]), matrix}));
    for (const std::int64_t row : rows[e]) places[row] = next++;
  }
  if (!has_matrices) return stack(results, 0);
  return reshape(rows_at(concatenate(results, 0), {places.begin() + 1, places.end()}),
                 with_size(in[0].shape(), -1, results[0].size(1)));
}

class Mixture {
 public:
  Mixture(Step& step, const Site& site, const graph::Experts& op)
      : step_(step), call_(site.call), per_token_(op.per_token), routed_(route(step, site, op)) {
    const auto copied = [](const Values& in) {
      return floats(unsqueeze(in[0], 2),
                    {in[0].size(0), in[0].size(1), in[1].size(2), in[0].size(2)});
    };
    const Mistake weighted{
        cause::expert_weights, weighted_before,
        [=](const Values& in, const Share&) { return times(copied(in), unsqueeze(in[1], -1)); }};
    copies_ = step.add({{site.inputs[0], routed_.weights}, copied, {}, {weighted}});
    const NodeId both = linear(copies_, 0, Side::transposed, 1);
    activated_ = replay(step, {call_, {half(both, 0), half(both, 1)}}, op.activation);
    results_ = linear(activated_.output, 1, Side::transposed, step.setting.feature_parts);
  }

  [[nodiscard]] NodeId forward() const {
    Node node = total({results_, routed_.weights, routed_.experts}, 2,
                      [](const Values& in) { return times(in[0], unsqueeze(in[1], -1)); });
    const auto unweighted = [right = node.compute](const Values& in, const Share&) {
      return right({in[0], cast(not_equal(in[1], 0), DType::f32)});
    };
    node.mistakes.push_back(
        {cause::expert_weights, "the experts' weights are left out", unweighted});
    node.mistakes.push_back({cause::expert_weights, weighted_before, unweighted});
    add_order_mistake(node, 1, "the experts' results are left in the experts' order");
    add_order_mistake(
        node, 2,
        "the experts' results are sorted again, instead of being put back in the tokens' order");
    return step_.add(node);
  }

  [[nodiscard]] NodeIds backward(NodeId dy) const {
    const NodeId dw = step_.add(total(
        {results_, dy}, 3, [](const Values& in) { return times(in[0], unsqueeze(in[1], 2)); }));
    const auto weighted = [](const Values& in) {
      return unsqueeze(in[0], 2) * unsqueeze(in[1], -1);
    };
    const NodeId dresults = step_.add({{dy, routed_.weights}, weighted, step_.roundings(1)});
    set_gradient(1, dresults, activated_.output);
    const NodeIds halves = activated_.backward(linear(dresults, 1, Side::plain, 1));
    const NodeId dboth = step_.add({halves, [](const Values& in) { return concatenate(in, 3); }});
    set_gradient(0, dboth, copies_);
    const NodeId dcopies = linear(dboth, 0, Side::plain, step_.setting.feature_parts);
    const NodeId dx = step_.add(total({dcopies}, 2, [](const Values& in) { return in[0]; }));
    return {dx, routed_.backward(dw)};
  }

 private:
  enum class Side { plain, transposed };

  static constexpr const char* weighted_before =
      "the weights are applied before the experts, and not after them";

  [[nodiscard]] NodeId half(NodeId x, int which) const {
    return step_.add({{x}, [=](const Values& in) {
                        return slice(in[0], 3, balanced_range(in[0].size(3), 2, which));
                      }});
  }

  [[nodiscard]] Node for_each_expert(const Product& product, NodeId a, NodeId b) const {
    const Node one = product.node(step_, {});
    const std::int64_t count = step_.model.experts;
    const auto error_stddev = [=](const Operands& at) {
      return by_expert(at.values, count, [&](const Values& own) {
        return one.error_stddev({own, {}, one.compute(own)});
      });
    };
    Node node{{a, b, routed_.experts},
              [=](const Values& in) { return by_expert(in, count, one.compute); },
              error_stddev,
              one.mistakes};
    for (Mistake& mistake : node.mistakes) {
      mistake.compute = [=, wrong = mistake.compute](const Values& in, const Share& share) {
        return by_expert(in, count, [&](const Values& own) { return wrong(own, share); });
      };
    }
    return node;
  }

  [[nodiscard]] NodeId linear(NodeId x, int weight, Side side, std::int64_t parts) const {
    const auto factors = [=](const Values& in) {
      return Product::Factors{in[0], side == Side::transposed ? transpose(in[1]) : in[1]};
    };
    return step_.add(
        for_each_expert({factors, {}, parts}, x, step_.weights.at(call_.weights[weight])));
  }

  // Of `term(inputs)` over slots, which may be added one at a time, or over features.
  [[nodiscard]] Node total(NodeIds inputs, int axis,
                           const std::function<Tensor(const Values&)>& term) const {
    const auto factors = [=](const Values& in) {
      const Tensor terms = transpose(term(in), axis, 3);
      return Product::Factors{terms, ones({terms.size(3), 1})};
    };
    const auto arrange = [](const Tensor& y, const Values&) {
      return reshape(y, without_axis(y.shape(), 3));
    };
    return Product{factors, arrange, axis == 2 ? per_token_ : step_.setting.feature_parts}.node(
        step_, std::move(inputs));
  }

  // A rank sorts its tokens' slots by expert to send them. Here that is done so often, and never
  // undone.
  void add_order_mistake(Node& node, int sorts, const char* claim) const {
    const auto compute = [=, count = per_token_, right = node.compute](Values in,
                                                                       const Share& share) {
      const std::vector<double> ids = in[2].to_vector();
      Indices own;
      const Slice slots =
          tokens_of(share.layout, share.rank, in[2].shape()).with(2, Range{0, count});
      for_each_element(slots, [&](std::int64_t, std::int64_t slot) { own.push_back(slot); });
      Indices sorted = own;
      std::stable_sort(sorted.begin(), sorted.end(),
                       [&](auto a, auto b) { return ids[a] < ids[b]; });
      Indices from(ids.size());
      std::iota(from.begin(), from.end(), 0);
      for (std::size_t i = 0; i < own.size(); ++i) from[own[i]] = sorted[i];
      for (int i = 0; i < sorts; ++i)
        in[0] = reshape(rows_at(as_matrix(in[0]), from), in[0].shape());
      return right(in);
    };
    node.mistakes.push_back({cause::permuted, claim, compute});
  }

  void set_gradient(int weight, NodeId dy, NodeId x) const {
    const auto factors = [](const Values& in) { return Product::Factors{transpose(in[0]), in[1]}; };
    Node node = for_each_expert({factors, {}, step_.setting.token_parts}, dy, x);
    if (step_.setting.layout.ep > 1) add_group_mistakes(node);
    step_.set_gradient(call_.weights[weight], with_token_mistakes(step_, node, call_));
  }

  static void add_group_mistakes(Node& node) {
    // From the tokens that reach this rank's experts.
    const auto own = [right = node.compute](Values in, const Share& share) {
      const Layout& layout = share.layout;
      Tensor arrives = zeros({in[0].size(0), in[0].size(1), 1, 1});
      for (int index = 0; index < layout.ep; ++index) {
        const int peer = share.rank + (index - layout.expert_index(share.rank)) * layout.tp;
        arrives = arrives + only_tokens_of(ones(arrives.shape()), layout, peer);
      }
      in[0] = times(in[0], arrives);
      return right(in);
    };
    const auto all = [right = node.compute](const Values& in, const Share&) { return right(in); };
    node.mistakes.push_back(
        {cause::missing_reduce,
         "an expert's gradient is not reduced over the ranks that hold that expert", own});
    const auto add = [&](const std::string& group, const auto& gradient) {
      for (const bool averages : {false, true}) {
        node.mistakes.push_back({cause::wrong_group,
                                 text("an expert's gradient is ", averages ? "averaged" : "summed",
                                      " over ", group, ", which hold other experts"),
                                 [=](const Values& in, const Share& share) {
                                   return times(mixed_up(gradient(in, share), share.layout.ep),
                                                averages ? 1.0 / share.layout.ep : 1);
                                 }});
      }
    };
    add("all data-parallel ranks", all);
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
  std::int64_t per_token_;
  Routed routed_;
  NodeId copies_;
  Replayed activated_;
  NodeId results_;
};

}  // namespace

Replayed replay(Step& step, const Site& site, const graph::Experts& op) {
  const Mixture mixture(step, site, op);
  const NodeId output = mixture.forward();
  step.nodes[output].role = Role::layer;
  return {output, [=](NodeId dy) { return mixture.backward(dy); }};
}

}  // namespace goldshard::replay
