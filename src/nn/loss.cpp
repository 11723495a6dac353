#include <goldshard/nn/loss.hpp>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>
#include <goldshard/tensor/views.hpp>

#include "autodiff/record.hpp"
#include "core/indexing.hpp"
#include "core/parallel_for.hpp"
#include "nn/vocabulary.hpp"
#include "tensor/blocks.hpp"
#include "tensor/widening.hpp"

namespace goldshard {
namespace {

// The logits less each token's largest, as [tokens, V]. A large vocabulary makes them the largest
// array of a step, so they are widened a block of tokens at a time.
struct ShiftedLogits {
  Tensor logits;
  Tensor top;  // [tokens, 1]

  [[nodiscard]] Tensor operator()(Range tokens) const {
    return cast(slice(logits, 0, tokens), top.dtype()) - slice(top, 0, tokens);
  }

  // f64 sums are ordinary ones, which blocks would change.
  [[nodiscard]] std::int64_t tokens_at_once() const {
    return 1 + (top.dtype() == DType::f64 ? top.size(0) : (1 << 17) / (1 + logits.size(1)));
  }

  // Each token's Σ f(z).
  [[nodiscard]] Sum total(Tensor (*f)(const Tensor&)) const {
    const auto of = [z = *this, f](Range tokens) { return Sum::over(f(z(tokens)), {-1}); };
    if (top.size(0) <= tokens_at_once()) return of({0, top.size(0)});
    SumInBlocks all({top.size(0)});
    parallel_for(top.size(0), tokens_at_once(),
                 [&](Range tokens) { all.add(tokens.begin, of(tokens)); });
    return all.finish(1, [=](std::int64_t token) { return of({token, token + 1}); });
  }

  // Each token's z at its label, as a sum that is empty on the other shards.
  [[nodiscard]] Sum at(const Tensor& labels, Range held) const {
    std::vector<std::int64_t> positions;
    std::vector<std::int64_t> tokens;
    const auto wanted = labels.to_vector<std::int64_t>();
    for (std::int64_t token = 0; token < std::ssize(wanted); ++token) {
      if (!held.contains(wanted[token])) continue;
      positions.push_back(token * held.size() + wanted[token] - held.begin);
      tokens.push_back(token);
    }
    const auto found = [&](const Tensor& x, const std::vector<std::int64_t>& indices) {
      const Tensor at = Tensor::from_vector({std::ssize(indices)}, indices);
      return cast(take(reshape(x, {x.numel()}), 0, at), top.dtype());
    };
    return Sum(found(logits, positions) - found(top, tokens))
        .scatter_add(0, tokens, labels.numel());
  }
};

}  // namespace

Variable cross_entropy(const Variable& logits, const Tensor& given_labels,
                       const VocabularyShard& shard, const AcrossShards& across,
                       const CrossEntropyOptions& options) {
  const double smoothing = options.label_smoothing;
  if (!(smoothing >= 0 && smoothing <= 1))
    refuse("cross_entropy: label_smoothing must lie in [0, 1], not ", smoothing);
  if (given_labels.shape() != without_axis(logits.shape(), -1)) {
    refuse("cross_entropy: the labels ", describe(given_labels), " do not fit the logits ",
           describe(logits.value()));
  }
  const Tensor labels = checked_ids("label", given_labels, shard.total, options.ignore_index);
  const Tensor valid = not_equal(labels, static_cast<double>(options.ignore_index));
  require_float("cross_entropy", logits.value());
  const DType wide = wide_dtype(logits.dtype());
  const std::int64_t count = labels.numel();

  const Tensor top = across.max(cast(max(logits.value(), -1), wide));
  const ShiftedLogits z{reshape(logits.value(), {count, logits.shape().back()}),
                        reshape(top, {count, 1})};
  const auto rounded = [&](const Sum& local, const RoundOptions& how) {
    return across.sum(local.reshape(labels.shape())).round(wide, how);
  };
  const Tensor total = rounded(z.total(exp), {.tag = "softmax denominator"});
  const Tensor log_total = log(total);
  Tensor loss = log_total - rounded(z.at(labels, shard.held), {.tag = "target logit"});
  if (smoothing != 0) {
    const Tensor mean_z = rounded(z.total([](const Tensor& x) { return x; }),
                                  {.divisor = shard.total, .tag = "mean logit"});
    loss = (1 - smoothing) * loss + smoothing * (log_total - mean_z);
  }

  const auto slope_of = [=](Range tokens) {
    const auto own = [&](const Tensor& x) { return slice(reshape(x, {count, 1}), 0, tokens); };
    const double spread = smoothing / static_cast<double>(shard.total);
    const Tensor is_label = equal(arange(shard.held), own(labels));
    const Tensor target = select(is_label, full({}, 1 - smoothing + spread, wide), spread);
    return select(own(valid), exp(z(tokens)) / own(total) - target, 0);
  };
  return record(
      OpKind::local, "cross_entropy", select(valid, loss, 0), {logits},
      [=, shape = logits.shape()](const Tensor& dy) {
        const TensorInBlocks slope(shape, wide);
        parallel_for(count, z.tokens_at_once(), [&](Range tokens) {
          slope.put(tokens.begin * shape.back(), slope_of(tokens));
        });
        return Gradients{Sum::product(slope.tensor(), unsqueeze(select(valid, dy, 0), -1))};
      });
}

Variable cross_entropy(const Variable& logits, const Tensor& labels,
                       const CrossEntropyOptions& options) {
  const std::int64_t classes = logits.value().size(-1);
  return cross_entropy(logits, labels, {classes, {0, classes}}, {}, options);
}

}  // namespace goldshard
