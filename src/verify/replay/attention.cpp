// Attention, step by step as an eager implementation rounds it. Fused kernels round less.
// Outside, tensors are [B, T, heads · D]; inside, [B, heads, T, D] or [B, heads, T, T].

#include <cmath>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>

#include "train/blueprint.hpp"
#include "verify/replay/parts.hpp"

namespace goldshard::replay {
namespace {

Tensor by_head(const Tensor& x, std::int64_t head_dim) {
  return transpose(reshape(x, {x.size(0), x.size(1), -1, head_dim}), 1, 2);
}

Tensor merged(const Tensor& x) {
  return reshape(transpose(x, 1, 2), {x.size(0), x.size(2), -1});
}

// x · cos + partner(x) · sin, where each feature has an angle and a partner in its head.
struct Rotation {
  Tensor angles;
  Tensor partners;
};

enum class Pairing { halves, neighbours };

Rotation rotation_of(const Tensor& x, const ModelConfig& config, Pairing pairing, double sign) {
  const std::vector<double> frequencies = rotary_frequencies(config).to_vector();
  const std::int64_t half = config.head_dim / 2;
  const std::int64_t apart = pairing == Pairing::halves ? half : 1;
  std::vector<double> speeds;
  std::vector<std::int64_t> partners;
  for (std::int64_t i = 0; i < x.size(2); ++i) {
    const bool leads = i / apart % 2 == 0;
    const std::int64_t pair = pairing == Pairing::halves ? i % half : i / 2 % half;
    speeds.push_back(frequencies[pair] * (leads ? -sign : sign));
    partners.push_back(leads ? i + apart : i - apart);
  }
  const Tensor positions = broadcast_to(unsqueeze(arange(x.size(1)), 1), {x.size(1), x.size(2)});
  return {times(positions, Tensor({x.size(2)}, speeds)),
          take(x, 2, Tensor::from_vector({x.size(2)}, partners))};
}

// `sign` is -1 in backward.
NodeId rotate(Step& step, NodeId input, double sign) {
  const ModelConfig& config = step.setting.config;
  if (config.architecture != Architecture::llama) return input;
  const auto turn = [&config, sign](const Tensor& x, Pairing pairing) {
    const Rotation rotation = rotation_of(x, config, pairing, sign);
    return pointwise([](double a, double b, double t) { return a * std::cos(t) + b * std::sin(t); },
                     x, rotation.partners, rotation.angles);
  };
  const auto spread = [&config, sign, p = step.precision](const Operands& at) {
    const Rotation rotation = rotation_of(at.values[0], config, Pairing::halves, sign);
    const auto of_element = [=, wide = bounds::operation](double a, double b, double t) {
      const double size = in_quadrature(a, b);
      return in_quadrature(p.error_stddev(size, 2), size * wide.error_stddev(t));
    };
    return pointwise(of_element, at.values[0], rotation.partners, rotation.angles);
  };
  const Mistake interleaved{
      "rotary-pairs", "rotary embeddings turn neighbouring features, and not i with i + D/2",
      [=](const Values& in, const Share&) { return turn(in[0], Pairing::neighbours); }};
  const auto compute = [=](const Values& in) { return turn(in[0], Pairing::halves); };
  return step.add({{input}, compute, spread, {interleaved}});
}

Tensor softmax(const Tensor& scores) {
  const Tensor e = pointwise([](double s, double top) { return std::exp(s - top); }, scores,
                             unsqueeze(max(scores, -1), -1));
  return pointwise([](double x, double total) { return x / total; }, e, unsqueeze(sum(e, -1), -1));
}

Tensor causal_softmax(const Values& in) {
  const Tensor positions = arange(in[0].size(-1));
  return softmax(select(less_equal(positions, unsqueeze(positions, 1)), in[0], -HUGE_VAL));
}

class Heads {
 public:
  Heads(Step& step, AttentionSite site, const std::vector<NodeId>& qkv)
      : step_(step), site_(std::move(site)), qkv_(qkv), mask_(dropout_mask(step, site_.dropout)) {
    const ModelConfig& config = step.setting.config;
    if (config.scale_attention) scale_ /= std::sqrt(static_cast<double>(config.head_dim));
    if (config.scale_attention_by_layer) scale_ /= static_cast<double>(site_.layer + 1);
  }

  [[nodiscard]] NodeId forward() const {
    const Inside at = inside();
    return step_.add(product(at.dropped, Side::plain, at.v, Side::plain, 1, Result::merged));
  }

  // As fused kernels do, it computes the probabilities again, which spares the replay's memory, and
  // centres their gradient on Σ dy·y, whose rounding does not cancel against that of dp.
  [[nodiscard]] std::vector<NodeId> backward(NodeId merged_dy) const {
    const Inside at = inside();
    const NodeId dy = for_each_query_head(merged_dy);
    const NodeId y = step_.add(product(at.dropped, Side::plain, at.v, Side::plain));
    const NodeId dp = masked(step_, step_.add(product(dy, Side::plain, at.v, Side::turned)), mask_);
    const auto centred = [](const Values& in) {
      return pointwise([](double p, double d, double centre) { return p * (d - centre); }, in[0],
                       in[1], in[2]);
    };
    const NodeId ds = step_.add({{at.p, dp, row_dots(dy, y)}, centred, step_.roundings(3)});
    const NodeId dq =
        step_.add(product(ds, Side::plain, at.k, Side::plain, scale_, Result::merged));
    const NodeId dk = step_.add(product(ds, Side::turned, at.q, Side::plain, scale_));
    const NodeId dv = step_.add(product(at.dropped, Side::turned, dy, Side::plain));
    return {rotate(step_, dq, -1), rotate(step_, sum_over_group(dk), -1), sum_over_group(dv)};
  }

 private:
  enum class Side { plain, turned };
  enum class Result { by_head, merged };
  struct Inside {
    NodeId q, k, v, p, dropped;
  };

  [[nodiscard]] Inside inside() const {
    const NodeId q = for_each_query_head(rotate(step_, qkv_[0], 1));
    const NodeId k = for_each_query_head(rotate(step_, qkv_[1], 1));
    Node scores = product(q, Side::plain, k, Side::turned, scale_);
    const auto add_scale_mistake = [&](const char* claim, double factor) {
      scores.mistakes.push_back(
          {"attention-scale", claim, [=, right = scores.compute](const Values& in, const Share&) {
             return times(right(in), factor);
           }});
    };
    const auto heads = static_cast<double>(step_.setting.config.heads);
    add_scale_mistake("the attention scores are not scaled", 1 / scale_);
    add_scale_mistake("the attention scores are scaled twice", scale_);
    add_scale_mistake("the scores are scaled by the width of all heads", 1 / std::sqrt(heads));
    add_scale_mistake("the scores are scaled by the width of the rank's heads",
                      std::sqrt(step_.setting.layout.tp / heads));
    const NodeId p = probabilities(step_.add(scores));
    return {q, k, for_each_query_head(qkv_[2]), p, masked(step_, p, mask_)};
  }

  [[nodiscard]] NodeId probabilities(NodeId scores) const {
    const auto spread = [precision = step_.precision](const Operands& at) {
      const auto of_element = [=, wide = bounds::operation](double p, double score) {
        return p == 0 ? 0
                      : in_quadrature(precision.error_stddev(p, 3), p * wide.error_stddev(score));
      };
      return pointwise(of_element, at.result, at.values[0]);
    };
    const Mistake unmasked{"attention-mask", "attention has no causal mask",
                           [](const Values& in, const Share&) { return softmax(in[0]); }};
    return step_.add({{scores}, causal_softmax, spread, {unmasked}});
  }

  [[nodiscard]] Node product(NodeId a, Side left, NodeId b, Side right, double scale = 1,
                             Result result = Result::by_head) const {
    const auto factors = [=](const Values& in) {
      return Product::Factors{.a = left == Side::turned ? transpose(in[0]) : in[0],
                              .b = right == Side::turned ? transpose(in[1]) : in[1],
                              .scale = scale};
    };
    const auto arrange = [=](const Tensor& y, const Values&) {
      return result == Result::merged ? merged(y) : y;
    };
    return Product{factors, arrange}.node(step_, {a, b});
  }

  [[nodiscard]] NodeId row_dots(NodeId a, NodeId b) const {
    const auto factors = [](const Values& in) {
      return Product::Factors{times(in[0], in[1]), ones({in[0].size(-1), 1})};
    };
    return step_.add(Product{factors}.node(step_, {a, b}));
  }

  [[nodiscard]] NodeId for_each_query_head(NodeId x) const {
    const auto repeated = [&config = step_.setting.config](const Tensor& features, auto choose) {
      const Tensor own = by_head(features, config.head_dim);
      std::vector<std::int64_t> sources(config.heads);
      for (std::int64_t head = 0; head < config.heads; ++head)
        sources[head] = choose(head, own.size(1), config.heads);
      return take(own, 1, Tensor::from_vector({config.heads}, sources));
    };
    const auto in_runs = [=](const Values& in) {
      return repeated(in[0], [](auto head, auto own, auto all) { return head * own / all; });
    };
    const auto in_turn = [=](const Values& in, const Share&) {
      return repeated(in[0], [](auto head, auto own, auto) { return head % own; });
    };
    const Mistake tiled{"kv-heads", "query heads take the kv heads in turn, and not in runs",
                        in_turn};
    return step_.add({{x}, in_runs, {}, {tiled}});
  }

  // From a gradient for each query head to one for each kv head.
  [[nodiscard]] NodeId sum_over_group(NodeId x) const {
    const ModelConfig& config = step_.setting.config;
    const std::int64_t group = config.heads / config.kv_heads;
    const auto factors = [=](const Values& in) {
      const Tensor grouped = reshape(in[0], {-1, group, in[0].size(2) * in[0].size(3)});
      return Product::Factors{transpose(grouped), ones({group, 1})};
    };
    const auto arrange = [](const Tensor& y, const Values& in) {
      return merged(reshape(y, {in[0].size(0), -1, in[0].size(2), in[0].size(3)}));
    };
    Node node = Product{factors, arrange, group}.node(step_, {x});
    node.mistakes.push_back(
        {"missing-reduce", "the ranks that share a kv head do not add their gradients of it",
         [right = node.compute, queries = site_.queries](const Values& in, const Share& share) {
           return right({by_head(only(merged(in[0]), 2, share.held(queries, 2)), in[0].size(3))});
         }});
    return step_.add(node);
  }

  Step& step_;
  AttentionSite site_;
  std::vector<NodeId> qkv_;
  std::optional<NodeId> mask_;
  double scale_ = 1;
};

NodeId third_of(Step& step, NodeId fused, int index) {
  return step.add({{fused}, [index](const Values& in) {
                     return split(in[0], 2, balanced_sizes(in[0].size(2), 3))[index];
                   }});
}

}  // namespace

Junction attention(Step& step, const AttentionSite& site, const std::vector<NodeId>& inputs) {
  const bool fused = inputs.size() == 1;
  std::vector<NodeId> qkv = fused ? std::vector<NodeId>() : inputs;
  for (int index = 0; fused && index < 3; ++index) qkv.push_back(third_of(step, inputs[0], index));
  const Heads heads(step, site, qkv);
  return {heads.forward(), [=, &step](NodeId dy) -> std::vector<NodeId> {
            std::vector<NodeId> gradients = heads.backward(dy);
            if (!fused) return gradients;
            const auto join = [](const Values& in) { return concatenate(in, 2); };
            return {step.add({gradients, join, step.roundings(1)})};
          }};
}

}  // namespace goldshard::replay
