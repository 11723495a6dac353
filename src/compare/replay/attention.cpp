// Attention, step by step as an eager implementation rounds it. Fused kernels round less.
// Outside, tensors are [B, T, heads · D]; inside, [B, heads, T, D] or [B, heads, T, T].

#include <cmath>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>

#include "compare/replay/attention_mask.hpp"
#include "compare/replay/parts.hpp"
#include "core/indexing.hpp"
#include "core/text.hpp"

namespace goldshard::replay {
namespace {

Tensor by_head(const Tensor& x, std::int64_t head_dim) {
  return transpose(reshape(x, {x.size(0), x.size(1), -1, head_dim}), 1, 2);
}

Tensor merged(const Tensor& x) {
  return reshape(transpose(x, 1, 2), {x.size(0), x.size(2), -1});
}

class Heads {
 public:
  Heads(Step& step, const Site& site, const graph::Attention& op)
      : step_(step),
        site_(site),
        op_(op),
        heads_(site.call.features.parts[0]),
        dropout_(dropout_mask(step, site.call.name)),
        mask_{step.setting, op.window},
        blocks_(mask_.blocks(heads_.width)) {}

  [[nodiscard]] NodeId forward() const {
    const Inputs all = inputs();
    const NodeId first = next();
    NodeIds results;
    for (const Block& block : blocks_) {
      const Inside at = inside(all, block);
      results.push_back(
          step_.add(product(at.dropped, Side::plain, at.v, Side::plain, 1, Result::merged)));
    }
    return joined(first, results);
  }

  // As fused kernels do, it computes the probabilities again, which spares the replay's memory, and
  // centres their gradient on Σ dy·y, whose rounding does not cancel against that of dp.
  [[nodiscard]] NodeIds backward(NodeId merged_dy) const {
    const Inputs all = inputs();
    const NodeId all_dy = for_each_query_head(merged_dy);
    const NodeId first = next();
    NodeIds dqs;
    std::optional<NodeId> dk;
    std::optional<NodeId> dv;
    for (const Block& block : blocks_) {
      const Inside at = inside(all, block);
      const NodeId dy = queries_of(all_dy, block);
      const NodeId y = step_.add(product(at.dropped, Side::plain, at.v, Side::plain));
      const NodeId dp =
          masked(step_, step_.add(product(dy, Side::plain, at.v, Side::transposed)), at.dropout);
      const auto centred = [](const Values& in) {
        return pointwise([](double p, double d, double centre) { return p * (d - centre); }, in[0],
                         in[1], in[2]);
      };
      NodeId ds = step_.add({{at.p, dp, row_dots(dy, y)}, centred, step_.roundings(3)});
      if (op_.softcap) ds = at.scores.backward(ds)[0];
      dqs.push_back(
          step_.add(product(ds, Side::plain, at.k, Side::plain, op_.scale, Result::merged)));
      dk = with_queries(dk, block, ds, at.q, op_.scale, "keys");
      dv = with_queries(dv, block, at.dropped, dy, 1, "values");
    }
    const NodeId dq = rotated(joined(first, dqs), -1);
    const NodeId keys = rotated(sum_over_group(rounded_once(dk.value())), -1);
    return {dq, keys, sum_over_group(rounded_once(dv.value()))};
  }

 private:
  enum class Side { plain, transposed };
  enum class Result { by_head, merged };
  struct Inputs {
    NodeId q, k, v;
  };
  // Of one block.
  struct Inside {
    NodeId q, k, v, p, dropped;
    std::optional<NodeId> dropout;
    Replayed scores;
  };

  [[nodiscard]] NodeId next() const { return static_cast<NodeId>(step_.nodes.size()); }

  // A ring makes a sum over positions rank by rank.
  [[nodiscard]] std::int64_t context_parts() const { return step_.setting.layout.cp; }

  [[nodiscard]] NodeId queries_of(NodeId x, const Block& block) const {
    if (blocks_.size() == 1) return x;
    return step_.add({{x}, [=](const Values& in) { return slice(in[0], 2, block.queries); }});
  }

  [[nodiscard]] NodeId keys_of(NodeId x, const Block& block, int axis = 2) const {
    if (blocks_.size() == 1) return x;
    std::vector<Mistake> mistakes = mask_.mistakes(block);
    for (Mistake& mistake : mistakes)
      mistake.compute = [](const Values& in, const Share&) { return in[0]; };
    return step_.add(
        {{x}, [=](const Values& in) { return slice(in[0], axis, block.keys); }, {}, mistakes});
  }

  // The blocks' results for their queries, whose nodes begin at `first`.
  [[nodiscard]] NodeId joined(NodeId first, const NodeIds& results) const {
    if (blocks_.size() == 1) return results[0];
    for (NodeId id = first; id < next(); ++id) step_.nodes[id].joined_by = next();
    return step_.add({results, [](const Values& in) { return concatenate(in, 1); }});
  }

  // The sum so far, with a block's terms of scale · aᵀ b. No part of the sum is rounded.
  [[nodiscard]] NodeId with_queries(std::optional<NodeId> so_far, const Block& block, NodeId a,
                                    NodeId b, double scale, const char* whose) const {
    Node terms = product(a, Side::transposed, b, Side::plain, scale);
    const auto from_own_queries = [=, right = terms.compute, length = mask_.length()](
                                      const Values& in, const Share& share) {
      const Tensor own = only(ones({length, 1}), 0, share.layout.queries(share.rank, length));
      return right({times(in[0], slice(own, 0, block.queries)), in[1]});
    };
    for (const char* words : {whose, "keys and values"}) {
      if (step_.setting.layout.cp == 1) break;
      terms.mistakes.push_back({cause::missing_reduce,
                                text("the gradients of the ", words,
                                     " are not returned to the context ranks that own them"),
                                from_own_queries});
    }
    if (blocks_.size() == 1) return step_.add(terms);
    terms.error_stddev = [=, precision = step_.precision](const Operands& at) {
      return rounded(times(term_norms(transpose(at.values[0]), at.values[1]), scale), precision, 2);
    };
    NodeIds inputs{step_.add(terms)};
    if (so_far) inputs.push_back(*so_far);
    return step_.add(
        {inputs, [=, length = mask_.length()](const Values& in) {
           const Range keys = block.keys_if(in[0].size(2));
           const auto none = [&](std::int64_t count) {
             return zeros(with_size(in[0].shape(), 2, count));
           };
           const Tensor all = concatenate({none(keys.begin), in[0], none(length - keys.end)}, 2);
           return in.size() == 1 ? all : all + in[1];
         }});
  }

  [[nodiscard]] NodeId rounded_once(NodeId total) const {
    if (blocks_.size() == 1) return total;
    const auto error_stddev = [form = SumForm{mask_.length(), context_parts()},
                               precision = step_.precision](const Operands& at) {
      return sum_stddev(at.result, zeros({}), form, precision);
    };
    return step_.add({{total}, [](const Values& in) { return in[0]; }, error_stddev});
  }

  [[nodiscard]] NodeId rotated(NodeId x, double sign) const {
    return op_.rope ? rotate(step_, x, *op_.rope, heads_.width, sign) : x;
  }

  [[nodiscard]] Inputs inputs() const {
    return {for_each_query_head(rotated(site_.inputs[0], 1)),
            for_each_query_head(rotated(site_.inputs[1], 1)), for_each_query_head(site_.inputs[2])};
  }

  [[nodiscard]] Inside inside(const Inputs& all, const Block& block) const {
    const NodeId q = queries_of(all.q, block);
    const NodeId k = keys_of(all.k, block);
    Node scores = product(q, Side::plain, k, Side::transposed, op_.scale);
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
    const NodeId p = probabilities(capped.output, block);
    std::optional<NodeId> dropout;
    if (dropout_) dropout = keys_of(queries_of(*dropout_, block), block, 3);
    const NodeId v = keys_of(all.v, block);
    return {q, k, v, p, masked(step_, p, dropout), dropout, capped};
  }

  [[nodiscard]] NodeId probabilities(NodeId scores, const Block& block) const {
    const auto error_stddev = [precision = step_.precision](const Operands& at) {
      const auto of_element = [=, wide = bounds::operation](double p, double score, double doubt) {
        const double all = in_quadrature(precision.error_stddev(p, 3), p * wide.error_stddev(score),
                                         unsampled_stddev(p, doubt));
        return p == 0 ? 0 : all;
      };
      return pointwise(of_element, at.result, at.values[0], at.error_stddevs[0]);
    };
    const auto compute = [mask = mask_, block](const Values& in) {
      return mask.softmax(in[0], block);
    };
    return step_.add({{scores}, compute, error_stddev, mask_.mistakes(block), Role::step, true});
  }

  [[nodiscard]] Node product(NodeId a, Side left, NodeId b, Side right, double scale = 1,
                             Result result = Result::by_head) const {
    const auto factors = [=](const Values& in) {
      return Product::Factors{.a = left == Side::transposed ? transpose(in[0]) : in[0],
                              .b = right == Side::transposed ? transpose(in[1]) : in[1],
                              .scale = scale};
    };
    const auto arrange = [=](const Tensor& y, const Values&) {
      return result == Result::merged ? merged(y) : y;
    };
    return Product{factors, arrange, right == Side::plain ? context_parts() : 1}.node(step_,
                                                                                      {a, b});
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
  std::optional<NodeId> dropout_;
  Mask mask_;
  std::vector<Block> blocks_;
};

}  // namespace

Replayed replay(Step& step, const Site& site, const graph::Attention& op) {
  const Heads heads(step, site, op);
  return {heads.forward(), [=](NodeId dy) { return heads.backward(dy); }};
}

}  // namespace goldshard::replay
