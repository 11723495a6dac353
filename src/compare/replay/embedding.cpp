#include <algorithm>

#include <goldshard/tensor/reductions.hpp>

#include "compare/replay/context.hpp"
#include "compare/replay/parts.hpp"
#include "judge/statistics/narrow.hpp"

namespace goldshard::replay {
namespace {

Tensor look_up(const Values& in) {
  return cast(take(in[0], 0, in[1]), DType::f32);
}

// A table's gradient as a product: which of the table's rows each token used, times the tokens'
// gradients. Only rows in use are computed. Its inputs are dy and the ids.
struct Scatter {
  std::int64_t rows;
  std::optional<std::int64_t> skipped_row;

  // Gives each row `reduce` of the gradients [n, N] of the n tokens that used it.
  [[nodiscard]] Tensor by_row(const Values& in,
                              const std::function<Tensor(const Tensor&)>& reduce) const {
    std::map<std::int64_t, std::vector<std::int64_t>> users;
    std::int64_t token = 0;
    for (const std::int64_t id : in[1].to_vector<std::int64_t>()) users[id].push_back(token++);
    if (skipped_row) users.erase(*skipped_row);

    const Tensor dy = as_matrix(in[0]);
    Values results{zeros({1, dy.size(1)})};
    std::vector<std::int64_t> result_of_row(rows);
    for (const auto& [id, tokens] : users) {
      result_of_row.at(id) = std::ssize(results);
      results.push_back(reduce(take(dy, 0, Tensor::from_vector({std::ssize(tokens)}, tokens))));
    }
    return take(concatenate(results, 0), 0, Tensor::from_vector({rows}, result_of_row));
  }

  static Tensor total(const Tensor& terms) { return unsqueeze(sum(terms, 0), 0); }

  [[nodiscard]] Tensor operator()(const Values& in) const { return by_row(in, total); }

  // Each data-parallel rank and micro-batch adds its own tokens, one at a time.
  [[nodiscard]] Tensor stalled(const Values& in, const Layout& layout,
                               NarrowAccumulator narrow) const {
    Tensor all = zeros({rows, in[0].size(-1)});
    for (int index = 0; index < layout.dp; ++index) {
      const Range own = layout.share(layout.peer(0, Axis::data, index), Axis::data, in[1].size(0));
      for (int part = 0; part < layout.micro_batches; ++part) {
        const Range samples = layout.micro_batch(own, part);
        all = plus(all, by_row({slice(in[0], 0, samples), slice(in[1], 0, samples)},
                               [&](const Tensor& terms) {
                                 return unsqueeze(narrow.sum_of_rows(terms), 0);
                               }));
      }
    }
    return all;
  }

  [[nodiscard]] Node node(const Step& step, NodeId dy, NodeId ids) const {
    const auto error_stddev = [*this, precision = step.precision,
                               parts = step.setting.token_parts](const Operands& at) {
      return by_row(at.values, [&](const Tensor& terms) {
        const std::int64_t count = terms.size(0);
        return sum_stddev(total(terms), term_norms(ones({1, count}), terms), {count, 1 + parts},
                          precision);
      });
    };
    Node result{{dy, ids}, *this, error_stddev};
    // Kernels add one token at a time, in the table's dtype, so each token is a part, up to a
    // limit.
    result.grant = [*this, precision = step.precision](const Operands& at) {
      const auto field = [&](Tensor Grant::*which) {
        return by_row(at.values, [&](const Tensor& terms) {
          const std::int64_t tokens =
              std::min(terms.size(0), bounds::narrow_embedding_gradient_tokens);
          return added_narrowly(total(terms), terms, tokens - 1, precision).*which;
        });
      };
      return Grant{field(&Grant::error_stddev), field(&Grant::size)};
    };
    if (const NarrowAccumulator narrow{step.setting.recipe.dtype}; narrow.dtype != DType::f32) {
      const auto compute = [*this, narrow](const Values& in, const Share& share) {
        return stalled(in, share.layout, narrow);
      };
      result.mistakes.push_back(
          {cause::narrow_accumulator, narrow.claim("the tokens of a row"), compute});
    }
    return result;
  }
};

// One node, not a sum of two, so that a replay holds few tensors of the table's size.
Node with_tied_use(const Step& step, const Node& lookup) {
  const auto factors = [](const Values& in) {
    return Product::Factors{transpose(as_matrix(in[2])), as_matrix(in[3])};
  };
  const Node head = Product{factors, {}, step.setting.token_parts + 1}.node(step, {});
  const auto both = [=](const Values& in) { return plus(lookup.compute(in), head.compute(in)); };
  const auto error_stddev = [=](const Operands& at) {
    const Tensor of_head = head.error_stddev(at);
    return hypot(of_head, lookup.error_stddev(at));
  };
  Node node{
      {lookup.inputs[0], lookup.inputs[1], step.tied_use[0], step.tied_use[1]}, both, error_stddev};
  node.grant = [of_lookup = lookup.grant](const Operands& at) {
    const Grant grant = of_lookup(at);
    return Grant{grant.error_stddev, maximum(grant.size, abs(at.result))};
  };
  const auto add = [&](const char* claim, auto compute) {
    node.mistakes.push_back({cause::missing_reduce, claim, compute});
  };
  add("the tied weight gets only the lookup's gradient, and not the output layer's",
      [=](const Values& in, const Share&) { return lookup.compute(in); });
  add("the tied weight gets only the output layer's gradient, and not the lookup's",
      [=](const Values& in, const Share&) { return head.compute(in); });
  add("the first and the last stage do not add their gradients of the tied weight",
      [=](const Values& in, const Share& share) {
        return (share.index(Axis::pipeline) == 0 ? lookup : head).compute(in);
      });
  add("the gradient is not reduced over the data-parallel ranks",
      [=](Values in, const Share& share) {
        for (const int i : {0, 2}) in[i] = only(in[i], 0, share.held("input_ids", 0));
        return both(in);
      });
  if (step.setting.layout.cp > 1) {
    add("the gradient is not reduced over the context-parallel ranks",
        [=](Values in, const Share& share) {
          for (const int i : {0, 2}) in[i] = only(in[i], 1, share.held("logits", 1));
          return both(in);
        });
  }
  add_means_of_means(step, node, {0, 2});
  for (Mistake mistake : lookup.mistakes) {
    mistake.compute = [=, of_lookup = mistake.compute](const Values& in, const Share& share) {
      return plus(of_lookup(in, share), head.compute(in));
    };
    node.mistakes.push_back(mistake);
  }
  return node;
}

// transformers looks the positions up once for the whole batch, so its gradient sums the samples.
Alternative summed_over_samples(Step& step, NodeId dy, int groups) {
  const auto factors = [groups, &setting = step.setting](const Values& in) {
    const std::int64_t batch = in[0].size(0);
    Tensor together = groups == 1 ? ones({batch, batch}) : zeros({batch, batch});
    for (int group = 0; groups > 1 && group < groups; ++group) {
      const auto samples =
          setting.locate("input_ids", setting.layout.peer(0, Axis::data, group)).ranges(0);
      together = plus(together, only(only(ones({batch, batch}), 0, samples), 1, samples));
    }
    return Product::Factors{together, reshape(in[0], {batch, -1})};
  };
  const auto arrange = [](const Tensor& y, const Values& in) { return reshape(y, in[0].shape()); };
  return {step.add(Product{factors, arrange, step.setting.token_parts}.node(step, {dy})),
          "a sum over samples"};
}

}  // namespace

Replayed replay(Step& step, const Site& site, const graph::TokenEmbedding& op) {
  const std::string& table = site.call.weights[0];
  Node node{{step.weights.at(table), step.input_ids}, look_up, step.roundings(1)};
  node.mistakes.push_back({cause::missing_reduce,
                           "each rank looks up its own vocabulary, and the ranks do not add up",
                           [table](const Values& in, const Share& share) {
                             return look_up({only(in[0], 0, share.held(table, 0)), in[1]});
                           }});
  return {step.add(node), [=, &step](NodeId dy) {
            const Node lookup =
                Scatter{step.model.vocabulary(), op.padding}.node(step, dy, step.input_ids);
            step.set_gradient(table, step.model.is_tied
                                         ? with_tied_use(step, lookup)
                                         : with_token_mistakes(step, lookup, site.call));
            return NodeIds{};
          }};
}

Replayed replay(Step& step, const Site& site, const graph::PositionEmbedding&) {
  const std::string& table = site.call.weights[0];
  const ModelInput& batch = step.setting.batch;
  Node positions{{}, [&batch](const Values&) { return batch.positions; }};
  for (const Numbering& local : local_numberings(step.setting)) {
    positions.mistakes.push_back({cause::local_positions,
                                  "each context rank counts its positions " + local.words,
                                  [=, &batch](const Values&, const Share&) {
                                    return broadcast_to(local.places, batch.ids.shape());
                                  }});
  }
  const NodeId ids = step.add(positions);
  return {step.add({{step.weights.at(table), ids}, look_up, step.roundings(1)}),
          [=, &step](NodeId dy) {
            const Node node = Scatter{step.model.weight(table).shape[0]}.node(step, dy, ids);
            step.set_gradient(table, with_token_mistakes(step, node, site.call));
            return NodeIds{};
          }};
}

std::vector<Alternative> sums_over_samples(Step& step, NodeId dy) {
  return {summed_over_samples(step, dy, 1), summed_over_samples(step, dy, step.setting.layout.dp)};
}

}  // namespace goldshard::replay
