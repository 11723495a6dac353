// Cross-entropy. With L as the log of the sum of exp(z) over a token's logits z, its loss is
// L - z[label], and its gradient is exp(z - L) - onehot. Most mistakes change L.

#include <algorithm>
#include <cmath>

#include <goldshard/parallel/regions.hpp>
#include <goldshard/parallel/vocabulary.hpp>
#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/indexing.hpp"
#include "core/text.hpp"
#include "judge/bounds/softmax.hpp"
#include "judge/ops/layers.hpp"
#include "judge/statistics/narrow.hpp"

namespace goldshard {
namespace {

NamedTensors run_cross_entropy(const OpCall& call, const Group& world) {
  return differentiate(call, DType::f32, [&](const Variables& inputs) {
    const Variable logits = scatter_to_region(inputs.at("logits"), world, -1, Split::balanced);
    return vocab_parallel_cross_entropy(logits, call["labels"], world,
                                        {.label_smoothing = call.settings.label_smoothing});
  });
}

// L - z, with each step stored as `dtype`, as in an unfused log-softmax. Other kernels subtract the
// logit from the whole of L, its shift included.
Bounded surprise_of(const Bounded& logits, DType dtype) {
  const auto keep = [=](const Bounded& step) { return stored(step, dtype); };
  const Bounded z = keep(bounds::shifted(logits));
  const Bounded log_sum = keep(log(keep(row_sum(keep(exp(z))))));
  return with_errors(keep(log_sum - z), logits + exactly(log_sum));
}

Results cross_entropy_formula(const OpCall& call) {
  if (call["logits"].numel() == 0) return {};
  const std::int64_t classes = call["logits"].size(-1);
  const double smoothing = call.settings.label_smoothing;
  const Tensor labels = unsqueeze(cast(call["labels"], DType::i64), -1);
  const Tensor valid = greater_equal(labels, 0);
  // A loss is taken of the very logits that a model returns, so they are not rounded again.
  const Bounded logits(call["logits"]);
  const DType dtype = call.dtype_of("logits");
  const auto keep = [&](const Bounded& step) {
    return call.has_narrow_out ? stored(step, dtype) : step;
  };
  Results results;
  const DType of_loss = call.has_narrow_out ? dtype : DType::f32;
  std::optional<Bounded> known;
  if (call.wants("out")) {
    const Bounded surprise = surprise_of(logits, of_loss);
    if (of_loss == dtype) known = surprise;
    const Tensor places =
        reshape(arange(labels.numel()) * static_cast<double>(classes), labels.shape()) +
        maximum(labels, 0);
    const Bounded at_label =
        surprise.viewed([&](const Tensor& t) { return take(reshape(t, {-1}), 0, places); });
    const Bounded loss = smoothing == 0 ? at_label
                                        : keep((1 - smoothing) * at_label) +
                                              keep(smoothing * keep(row_mean(surprise)));
    results.emplace("out", reshape(select(valid, loss, 0.0), call["labels"].shape()));
  }
  if (!call.has(upstream_name)) return results;

  const double each = smoothing / static_cast<double>(classes);
  const Bounded dy = stored(Bounded(unsqueeze(call[upstream_name], -1)), dtype);
  const Tensor is_label = equal(arange(classes), labels);
  Bounded p = stored(exp(-(known ? *known : surprise_of(logits, dtype))), dtype);
  // However large the logits' own errors are, they only move weight within a row.
  if (const Bounded given = call.as_given("logits"); !given.is_exact())
    p = with_errors(p, bounds::Softmax(given, DType::f32).shares());
  const auto smoothed = [&] {
    const Bounded target =
        stored(keep(select(is_label, Bounded(1 - smoothing + each), each)), dtype);
    // The backward of an unfused log-softmax adds up the targets, though they come to 1.
    return p * row_sum(target) - target;
  };
  const Bounded gradient = smoothing == 0 ? p - Bounded(is_label) : smoothed();
  results.emplace("logits.grad", select(valid, gradient * dy, 0.0));
  return results;
}

// Of some of each token's logits, as [..., 1]: their maximum, and the sum of exp(z - maximum).
struct Statistic {
  Tensor top;
  Tensor total;

  explicit Statistic(const Tensor& logits)
      : top(unsqueeze(max(logits, -1), -1)), total(unsqueeze(sum(exp(logits - top), -1), -1)) {}
  [[nodiscard]] Tensor log_sum() const { return top + log(total); }
};

// A kernel whose L is `wrong(logits, rank)`, which broadcasts to the logits. Each token's loss
// takes the L of its label.
Mistake with_log_sum(const char* cause, const std::string& claim,
                     const std::function<Tensor(const Tensor& logits, int rank)>& wrong) {
  return {cause, claim, [=](const OpCall& call) {
            const Tensor& logits = call["logits"];
            const Tensor labels = unsqueeze(cast(call["labels"], DType::i64), -1);
            const Tensor right = Statistic(logits).log_sum();
            const Tensor excess =
                select(greater_equal(labels, 0),
                       wrong(logits, call.placement.rank.index(Axis::tensor)) - right, 0);
            NamedTensors results = run_cross_entropy(call, Group());
            results["out"] =
                results["out"] + sum(select(equal(arange(logits.size(-1)), labels), excess, 0), -1);
            if (!call.has(upstream_name)) return results;
            const Tensor gain = exp(logits - right - excess) - exp(logits - right);
            results["logits.grad"] =
                results["logits.grad"] + gain * unsqueeze(call[upstream_name], -1);
            return results;
          }};
}

// For ranks that hold these `shards` of the classes. `own(mine, total of all ranks)` is a rank's L.
void add_local(Mistakes& all, const std::string& claim, const std::vector<Range>& shards,
               Tensor (*own)(const Statistic&, const Tensor&)) {
  const auto of_classes = [=](const Tensor& logits, int) {
    std::vector<std::pair<Statistic, Range>> ranks;
    Tensor total = zeros({});
    for (const Range shard : shards) {
      if (shard.size() == 0) continue;
      total = total + ranks.emplace_back(slice(logits, -1, shard), shard).first.total;
    }
    std::vector<Tensor> parts;
    parts.reserve(ranks.size());
    for (const auto& [mine, shard] : ranks)
      parts.push_back(broadcast_to(own(mine, total), with_size(logits.shape(), -1, shard.size())));
    return concatenate(parts, -1);
  };
  all.push_back(with_log_sum(cause::local_statistic, claim, of_classes));
  all.push_back(with_log_sum(cause::local_statistic, claim + ", and each rank keeps its own loss",
                             [=](const Tensor& logits, int rank) {
                               const auto first = std::min(shards[rank].begin, logits.size(-1) - 1);
                               return slice(of_classes(logits, rank), -1, {first, first + 1});
                             }));
}

Mistakes cross_entropy_mistakes(const OpCall& call, const NamedTensors&) {
  Mistakes all;
  const std::int64_t classes = call["logits"].size(-1);
  if (classes == 0) return all;
  for (const NarrowAccumulator narrow : NarrowAccumulator::likely_for(call.dtype_of("logits"))) {
    all.push_back(with_log_sum(cause::narrow_accumulator, narrow.claim("the exponentials"),
                               [=](const Tensor& logits, int) {
                                 const Tensor top = Statistic(logits).top;
                                 return top + log(unsqueeze(narrow.sum(exp(logits - top)), -1));
                               }));
  }
  std::vector<Range> shards = call.placement.shards;
  for (int rank = 0; call.placement.shards.empty() && rank < call.ranks; ++rank)
    shards.push_back(balanced_range(classes, call.ranks, rank));
  const auto ranks = static_cast<int>(shards.size());
  if (ranks > 1) {
    add_local(all, "the softmax sums over the rank's own vocabulary only", shards,
              [](const Statistic& mine, const Tensor&) { return mine.log_sum(); });
    add_local(all, "the softmax subtracts the maximum of the rank's own vocabulary", shards,
              [](const Statistic& mine, const Tensor& total) { return mine.top + log(total); });
  }
  for (const int copies : ranks > 1 ? std::vector{ranks} : std::vector{2, 4, 8}) {
    all.push_back(with_log_sum(
        cause::double_counted,
        text("the softmax counts each class once for each of ", copies, " ranks"),
        [=](const Tensor& logits, int) { return Statistic(logits).log_sum() + std::log(copies); }));
  }
  std::set<std::int64_t> sizes;
  for (const std::int64_t multiple : {1, 8, 64, 128})
    sizes.insert(ceil_div(classes, multiple * ranks) * multiple * ranks);
  sizes.erase(classes);
  for (const std::int64_t padded : sizes) {
    all.push_back(with_log_sum(
        cause::padded_vocabulary,
        text("the vocabulary is padded to ", padded, " and the softmax counts the padding"),
        [=](const Tensor& logits, int) {
          const Tensor padding = zeros(with_size(logits.shape(), -1, padded - classes));
          return Statistic(concatenate({logits, padding}, -1)).log_sum();
        }));
  }
  return all;
}

}  // namespace

Op cross_entropy_op() {
  return {"cross_entropy",
          "Each token's loss, in f32; ranks split V",
          {{"logits", "..., V"},
           {"labels", "...", OpInput::Kind::integer},
           optional_input(upstream_name, "...")},
          {"--label-smoothing"},
          run_cross_entropy,
          cross_entropy_formula,
          cross_entropy_mistakes};
}

}  // namespace goldshard
