// Attention, step by step as an eager implementation rounds it. Fused kernels round less.
// Outside, tensors are [B, T, heads · D]; inside, [B, heads, T, D] or [B, heads, T, T].

#include <cmath>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>

#include "core/text.hpp"
#include "verify/replay/parts.hpp"

namespace goldshard::replay {
namespace {

Tensor by_head(const Tensor& x, std::int64_t head_dim) {
  return transpose(reshape(x, {x.size(0), x.size(1), -1, head_dim}), 1, 2);
}

Tensor merged(const Tensor& x) {
  return reshape(transpose(x, 1, 2), {x.size(0), x.size(2), -1});
}

// Which keys a query sees.
struct Mask {
  const Setting& setting;
  std::optional<std::int64_t> window;
  // How far past its own key a query sees.
  std::int64_t ahead = 0;
  bool obeys_batch = true;
  Range lost = {};

  [[nodiscard]] Tensor softmax(const Tensor& scores) const {
    const Tensor keys = arange(scores.size(-1));
    const Tensor distance = unsqueeze(keys, 1) - keys;
    Tensor seen = logical_and(less_equal(static_cast<double>(-ahead), distance),
                              less(distance, window.value_or(keys.numel())));
    seen = logical_and(seen, equal(only(ones(keys.shape()), 0, {lost}), 0));
    if (const auto visible = setting.batch.visible(); visible && obeys_batch)
      seen = logical_and(seen, *visible);
    const Tensor kept = select(seen, scores, -HUGE_VAL);
    const auto weight = [keyless = setting.keyless == Keyless::average ? 1.0 : 0](double s,
                                                                                  double top) {
      return top == -HUGE_VAL ? keyless : std::exp(s - top);
    };
    const Tensor e = pointwise(weight, kept, unsqueeze(max(kept, -1), -1));
    return pointwise([](double x, double total) { return total == 0 ? 0 : x / total; }, e,
                     unsqueeze(sum(e, -1), -1));
  }

  [[nodiscard]] std::vector<Mistake> mistakes() const {
    std::vector<Mistake> all;
    const auto add = [&](const std::string& claim, const Mask& wrong) {
      all.push_back({cause::attention_mask, claim,
                     [=](const Values& in, const Share&) { return wrong.softmax(in[0]); }});
    };
    const std::int64_t length = setting.locate ? setting.batch.ids.size(1) : 0;
    add("attention has no causal mask", {setting, window, length});
    add("a query sees the key after its own", {setting, window, 1});
    add("a query does not see its own key", {setting, window, -1});
    // The first or the last tile of a kernel's loop.
    for (std::int64_t tile = 16; tile <= 128 && tile < length; tile *= 2) {
      for (const Range keys : {Range{0, tile}, Range{(length - 1) / tile * tile, length}}) {
        add(text("keys ", keys, " are left out"),
            {.setting = setting, .window = window, .lost = keys});
        all.back().cause = cause::lost_keys;
      }
    }
    if (setting.batch.keys || setting.batch.documents) {
      add("queries see padding, or the other documents in their row",
          {.setting = setting, .window = window, .obeys_batch = false});
    }
    if (!window) return all;
    add("attention has no window", {setting, std::nullopt});
    for (const std::int64_t keys : {*window + 1, *window - 1})
      add(text("the window holds ", keys, " keys, and not ", *window), {setting, keys});
    return all;
  }
};

class Heads {
 public:
  Heads(Step& step, const Site& site, const graph::Attention& op)
      : step_(step),
        site_(site),
        op_(op),
        heads_(site.call.features.parts[0]),
        mask_(dropout_mask(step, site.call.name)) {}

  [[nodiscard]] NodeId forward() const {
    const Inside at = inside();
    return step_.add(product(at.dropped, Side::plain, at.v, Side::plain, 1, Result::merged));
  }

  // As fused kernels do, it computes the probabilities again, which spares the replay's memory, and
  // centres their gradient on Σ dy·y, whose rounding does not cancel against that of dp.
  [[nodiscard]] NodeIds backward(NodeId merged_dy) const {
    const Inside at = inside();
    const NodeId dy = for_each_query_head(merged_dy);
    const NodeId y = step_.add(product(at.dropped, Side::plain, at.v, Side::plain));
    const NodeId dp = masked(step_, step_.add(product(dy, Side::plain, at.v, Side::turned)), mask_);
    const auto centred = [](const Values& in) {
      return pointwise([](double p, double d, double centre) { return p * (d - centre); }, in[0],
                       in[1], in[2]);
    };
    NodeId ds = step_.add({{at.p, dp, row_dots(dy, y)}, centred, step_.roundings(3)});
    if (op_.softcap) ds = at.scores.backward(ds)[0];
    const NodeId dq =
        step_.add(product(ds, Side::plain, at.k, Side::plain, op_.scale, Result::merged));
    const NodeId dk = step_.add(product(ds, Side::turned, at.q, Side::plain, op_.scale));
    const NodeId dv = step_.add(product(at.dropped, Side::turned, dy, Side::plain));
    return {turned(dq, -1), turned(sum_over_group(dk), -1), sum_over_group(dv)};
  }

 private:
  enum class Side { plain, turned };
  enum class Result { by_head, merged };
  struct Inside {
    NodeId q, k, v, p, dropped;
    Replayed scores;
  };

  [[nodiscard]] NodeId turned(NodeId x, double sign) const {
    return op_.rope ? rotate(step_, x, *op_.rope, heads_.width, sign) : x;
  }

  [[nodiscard]] Inside inside() const {
    const NodeId q = for_each_query_head(turned(site_.inputs[0], 1));
    const NodeId k = for_each_query_head(turned(site_.inputs[1], 1));
    Node scores = product(q, Side::plain, k, Side::turned, op_.scale);
    const auto add_scale_mistake = [&](const char* claim, double factor) {
      scores.mistakes.push_back({cause::attention_scale, claim,
                                 [=, right = scores.compute](const Values& in, const Share&) {
                                   return times(right(in), factor);
                                 }});
    };
    const auto heads = static_cast<double>(heads_.count);
    add_scale_mistake("the attention scores are not scaled", 1 / op_.scale);
    add_scale_mistake("the attention scores are scaled twice", op_.scale);
    add_scale_mistake("the scores are scaled by the width of all heads", 1 / std::sqrt(heads));
    add_scale_mistake("the scores are scaled by the width of the rank's heads",
                      std::sqrt(step_.setting.layout.tp / heads));
    if (const double usual = 1 / std::sqrt(heads_.width); usual != op_.scale)
      add_scale_mistake("the scores are scaled by the width of a head", usual / op_.scale);
    Replayed capped{step_.add(scores), {}};
    if (op_.softcap)
      capped = replay(step_, {site_.call, {capped.output}}, graph::Softcap{*op_.softcap});
    const NodeId p = probabilities(capped.output);
    return {q, k, for_each_query_head(site_.inputs[2]), p, masked(step_, p, mask_), capped};
  }

  [[nodiscard]] NodeId probabilities(NodeId scores) const {
    const auto error_stddev = [precision = step_.precision](const Operands& at) {
      const auto of_element = [=, wide = bounds::operation](double p, double score, double doubt) {
        return p == 0 ? 0
                      : in_quadrature(precision.error_stddev(p, 3), p * wide.error_stddev(score),
                                      unsampled_stddev(p, doubt));
      };
      return pointwise(of_element, at.result, at.values[0], at.error_stddevs[0]);
    };
    const Mask mask{step_.setting, op_.window};
    const auto compute = [=](const Values& in) { return mask.softmax(in[0]); };
    return step_.add({{scores}, compute, error_stddev, mask.mistakes(), Role::step, true});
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
    const auto repeated = [heads = heads_](const Tensor& features, auto choose) {
      const Tensor own = by_head(features, heads.width);
      std::vector<std::int64_t> sources(heads.count);
      for (std::int64_t head = 0; head < heads.count; ++head)
        sources[head] = choose(head, own.size(1), heads.count);
      return take(own, 1, Tensor::from_vector({heads.count}, sources));
    };
    const auto in_runs = [=](const Values& in) {
      return repeated(in[0], [](auto head, auto own, auto all) { return head * own / all; });
    };
    const auto in_turn = [=](const Values& in, const Share&) {
      return repeated(in[0], [](auto head, auto own, auto) { return head % own; });
    };
    const Mistake tiled{cause::kv_heads, "query heads take the kv heads in turn, and not in runs",
                        in_turn};
    return step_.add({{x}, in_runs, {}, {tiled}});
  }

  // From a gradient for each query head to one for each kv head.
  [[nodiscard]] NodeId sum_over_group(NodeId x) const {
    const std::int64_t group = step_.model.input(site_.call, 1).features.parts[0].sharers;
    const auto factors = [=](const Values& in) {
      const Tensor grouped = reshape(in[0], {-1, group, in[0].size(2) * in[0].size(3)});
      return Product::Factors{transpose(grouped), ones({group, 1})};
    };
    const auto arrange = [](const Tensor& y, const Values& in) {
      return merged(reshape(y, {in[0].size(0), -1, in[0].size(2), in[0].size(3)}));
    };
    Node node = Product{factors, arrange, group}.node(step_, {x});
    node.mistakes.push_back(
        {cause::missing_reduce, "the ranks that share a kv head do not add their gradients of it",
         [right = node.compute, &call = site_.call](const Values& in, const Share& share) {
           const std::vector<Range> own = call.traced_as.empty()
                                              ? call.features.held(share.layout, share.rank)
                                              : share.held(call.traced_as, 2);
           return right({by_head(only(merged(in[0]), 2, own), in[0].size(3))});
         }});
    return step_.add(node);
  }

  Step& step_;
  Site site_;
  const graph::Attention& op_;
  graph::Pieces heads_;
  std::optional<NodeId> mask_;
};

}  // namespace

Replayed replay(Step& step, const Site& site, const graph::Attention& op) {
  const Heads heads(step, site, op);
  return {heads.forward(), [=](NodeId dy) { return heads.backward(dy); }};
}

}  // namespace goldshard::replay
