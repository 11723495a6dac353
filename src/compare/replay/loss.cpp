// Cross-entropy. A token's loss is L - z[target], and its gradient is exp(z - L) - onehot, where L
// is the log of the sum of exp(z). Most mistakes change L, or the weight of a token in the mean.

#include <algorithm>
#include <cmath>
#include <numeric>

#include <goldshard/tensor/reductions.hpp>

#include "compare/replay/means.hpp"
#include "compare/replay/parts.hpp"
#include "core/text.hpp"

namespace goldshard::replay {
namespace {

// Of some of a token's logits: their maximum, and the sum of exp(z - maximum).
struct Statistic {
  double top = -HUGE_VAL;
  double total = 0;

  [[nodiscard]] double log_sum() const { return top + std::log(total); }
};

// L for the logits of shard `own`, given the statistics of all shards.
using Normalizer = std::function<double(const std::vector<Statistic>& shards, std::size_t own)>;

double local_sum(const std::vector<Statistic>& shards, std::size_t own) {
  return shards[own].log_sum();
}

double local_maximum(const std::vector<Statistic>& shards, std::size_t own) {
  double total = 0;
  for (const Statistic& shard : shards) total += shard.total;
  return shards[own].top + std::log(total);
}

// Its inputs are the logits and the labels.
class Tokens {
 public:
  explicit Tokens(const Values& in)
      : logits_(floats(in[0], in[0].shape())),
        targets_(shifted_labels({in[1], in[1]}).to_vector<std::int64_t>()),
        weights_(targets_.size()),
        shards_{{0, logits_.size(2)}} {
    add_mean({0, logits_.size(0)}, 1);
  }

  // Each of `groups` of samples takes its own mean, and they count alike.
  Tokens& with_means_of(const std::vector<Range>& groups) {
    std::fill(weights_.begin(), weights_.end(), 0);
    for (const Range group : groups) add_mean(group, 1 / static_cast<double>(groups.size()));
    return *this;
  }

  Tokens& with_only(Range samples) {
    for (std::int64_t token = 0; token < std::ssize(weights_); ++token) {
      if (!samples.contains(token / logits_.size(1))) weights_[token] = 0;
    }
    return *this;
  }

  Tokens& with_normalizer(Normalizer normalizer) {
    normalizer_ = std::move(normalizer);
    return *this;
  }

  Tokens& with_shards(const Share& share) {
    shards_.clear();
    for (int index = 0; index < share.layout.tp; ++index)
      shards_.push_back(share.peer(Axis::tensor, index).held("logits", 2).front());
    return *this;
  }

  // Each token's term of the loss. L is that of shard `own`, or else of the target's shard.
  [[nodiscard]] std::vector<double> terms(std::optional<std::size_t> own = {}) const {
    std::vector<double> result(targets_.size());
    for_each_shard([&](std::int64_t token, std::size_t shard, const float* z, double log_sum) {
      if (own ? shard == *own : shards_[shard].contains(targets_[token]))
        result[token] = weights_[token] * (log_sum - z[targets_[token]]);
    });
    return result;
  }

  [[nodiscard]] Tensor loss(std::optional<std::size_t> own = {}) const {
    const std::vector<double> all = terms(own);
    return full({}, std::accumulate(all.begin(), all.end(), 0.0));
  }

  // `f(weight, p, whether it is the target, z, L, index)` of each logit of the tokens that count.
  template <class F>
  [[nodiscard]] Tensor map(F f) const {
    const Fresh<float> out = allocate<float>(logits_.shape());
    std::fill_n(out.data, logits_.numel(), 0.0F);
    for_each_shard([&](std::int64_t token, std::size_t shard, const float* z, double log_sum) {
      for (std::int64_t id = shards_[shard].begin; id < shards_[shard].end; ++id) {
        const std::int64_t index = token * logits_.size(2) + id;
        out.data[index] =
            static_cast<float>(f(weights_[token], bounds::exponential(z[id] - log_sum),
                                 id == targets_[token], z[id], log_sum, index));
      }
    });
    return out.tensor;
  }

  [[nodiscard]] Tensor gradient() const {
    return map([](double weight, double p, bool hit, auto...) { return weight * (p - hit); });
  }

 private:
  void add_mean(Range samples, double weight) {
    const auto first = targets_.begin() + samples.begin * logits_.size(1);
    const auto last = targets_.begin() + samples.end * logits_.size(1);
    const auto counts = [&](std::int64_t id) { return id >= 0 && id < logits_.size(2); };
    const auto count = static_cast<double>(std::count_if(first, last, counts));
    for (auto target = first; target != last; ++target) {
      if (counts(*target)) weights_[target - targets_.begin()] = weight / count;
    }
  }

  template <class Visit>
  void for_each_shard(Visit visit) const {
    const auto of_token = [&](std::int64_t token) {
      const float* z = data_of<float>(logits_) + token * logits_.size(2);
      std::vector<Statistic> statistics;
      for (const Range shard : shards_) {
        Statistic& own = statistics.emplace_back();
        if (shard.size() > 0) own.top = *std::max_element(z + shard.begin, z + shard.end);
        for (auto id = shard.begin; id < shard.end; ++id)
          own.total += bounds::exponential(z[id] - own.top);
      }
      for (std::size_t shard = 0; shard < shards_.size(); ++shard)
        visit(token, shard, z, normalizer_(statistics, shard));
    };
    parallel_for(std::ssize(targets_), 1 + elementwise_grain / logits_.size(2), [&](Range tokens) {
      for (std::int64_t token = tokens.begin; token < tokens.end; ++token) {
        if (weights_[token] != 0) of_token(token);
      }
    });
  }

  Tensor logits_;
  std::vector<std::int64_t> targets_;
  std::vector<double> weights_;
  std::vector<Range> shards_;
  Normalizer normalizer_ = local_sum;
};

Range samples_of(const Share& share) {
  return share.held("input_ids", 0).front();
}

using Spoil = std::function<Tokens&(Tokens&, const Share&)>;

// Adds one mistake to both the loss and its gradient.
struct Mistakes {
  Node& loss;
  Node& gradient;

  void add(const std::string& cause, const std::string& claim, const Spoil& spoil) const {
    loss.mistakes.push_back({cause, claim, [=](const Values& in, const Share& share) {
                               Tokens tokens(in);
                               return spoil(tokens, share).loss();
                             }});
    gradient.mistakes.push_back({cause, claim, [=](const Values& in, const Share& share) {
                                   Tokens tokens(in);
                                   return spoil(tokens, share).gradient();
                                 }});
  }

  void add_means(const Means& means, int dp) const {
    add(cause::mean_of_means, means.averaged(),
        [=](Tokens& tokens, const Share&) -> Tokens& { return tokens.with_means_of(means.parts); });
    if (dp == 1 || means.micro_batches == 1) return;
    loss.mistakes.push_back(
        {cause::mean_of_means, text("on each rank, ", means.averaged()),
         [=](const Values& in, const Share& share) {
           const auto own =
               means.parts.begin() + std::ptrdiff_t{share.index(Axis::data)} * means.micro_batches;
           return Tokens(in).with_means_of({own, own + means.micro_batches}).loss();
         }});
  }

  void add_local(const char* claim, const Normalizer& normalizer) const {
    add(cause::local_statistic, claim, [=](Tokens& tokens, const Share& share) -> Tokens& {
      return tokens.with_shards(share).with_normalizer(normalizer);
    });
    loss.mistakes.push_back({cause::local_statistic,
                             text(claim, ", and each rank keeps its own loss"),
                             [=](const Values& in, const Share& share) {
                               return Tokens(in)
                                   .with_shards(share)
                                   .with_normalizer(normalizer)
                                   .loss(share.index(Axis::tensor));
                             }});
  }

  void add_padding(std::int64_t vocabulary, std::int64_t multiple) const {
    const std::int64_t extra = (multiple - vocabulary % multiple) % multiple;
    if (extra == 0) return;
    const auto normalizer = [=](const std::vector<Statistic>& all, std::size_t) {
      return std::log(std::exp(all[0].log_sum()) + static_cast<double>(extra));
    };
    add(cause::padded_vocabulary,
        text("the vocabulary is padded to ", vocabulary + extra,
             " and the softmax counts the padding"),
        [=](Tokens& tokens, const Share&) -> Tokens& {
          return tokens.with_normalizer(normalizer);
        });
  }

  void add_unreduced() const {
    add(cause::missing_reduce, "each data-parallel rank keeps its own share of the loss",
        [](Tokens& tokens, const Share& share) -> Tokens& {
          return tokens.with_only(samples_of(share));
        });
  }

  void add_all(const Setting& setting) const {
    const Layout& layout = setting.layout;
    for (const Means& means : likely_means(setting)) add_means(means, layout.dp);
    if (layout.dp > 1) add_unreduced();
    if (layout.tp > 1) {
      add_local("the softmax sums over the rank's own vocabulary only", local_sum);
      add_local("the softmax subtracts the maximum of the rank's own vocabulary", local_maximum);
    }
    for (const int multiple : {1, 8, 64, 128})
      add_padding(setting.config.graph->vocabulary(), multiple * layout.tp);
  }
};

// Adds any balancing loss to a node of the cross-entropy, and to each of its mistakes.
NodeId add_loss(Step& step, Node loss) {
  if (!step.balancing) return step.add(loss);
  loss.inputs.insert(loss.inputs.end(), step.router_logits.begin(), step.router_logits.end());
  loss.inputs.push_back(step.balancing->loss);
  const auto plain = loss.compute;
  loss.compute = [=](const Values& in) { return plus(plain(in), in.back()); };
  for (Mistake& mistake : loss.mistakes) {
    mistake.compute = [wrong = mistake.compute](const Values& in, const Share& share) {
      return plus(wrong(in, share), in.back());
    };
  }
  loss.mistakes.push_back({cause::routing, "the balancing loss is left out",
                           [=](const Values& in, const Share&) { return plain(in); }});
  loss.mistakes.push_back(
      {cause::local_statistic, Balancing::local_claim,
       [local = step.balancing->local_loss](const Values& in, const Share& share) {
         return Tokens(in).with_means_of({samples_of(share)}).loss() +
                local({in.begin() + 2, in.end() - 1}, share);
       }});
  return step.add(loss);
}

// The loss as each data-parallel rank has it, if its gradients are to be averaged.
Alternative by_data_rank(Step& step, Node loss, bool is_own_mean) {
  const Layout& layout = step.setting.layout;
  loss.compute = [=](const Values& in) {
    std::vector<double> losses;
    for (int index = 0; index < layout.dp; ++index) {
      const Range own = layout.share(layout.peer(0, Axis::data, index), Axis::data, in[1].size(0));
      losses.push_back(is_own_mean ? Tokens(in).with_means_of({own}).loss().item()
                                   : layout.dp * Tokens(in).with_only(own).loss().item());
    }
    return Tensor({layout.dp}, losses);
  };
  // It has fewer terms than the mean of all, and so a larger error.
  loss.error_stddev = [dp = layout.dp, of_all = loss.error_stddev](const Operands& at) {
    return times(of_all({at.values, at.error_stddevs, mean(at.result, 0)}), dp);
  };
  return {add_loss(step, loss),
          is_own_mean ? "each rank's own mean" : "each rank's share times the number of ranks",
          true};
}

}  // namespace

NodeId cross_entropy(Step& step, NodeId logits, NodeId labels) {
  const Rounding p = step.precision;
  const Rounding wide = bounds::operation;
  // Granted: log-probabilities in the run's dtype, and f32 sums of exponentials and of losses.
  // Once a sum of exponentials is near 1, it rounds at that size for each further one.
  const auto loss_stddev = [=](const Operands& at) {
    const std::vector<double> terms = Tokens(at.values).terms();
    const double each =
        std::sqrt(std::inner_product(terms.begin(), terms.end(), terms.begin(), 0.));
    const auto tokens = static_cast<double>(terms.size());
    return full({}, in_quadrature(p.error_stddev(each),
                                  wide.error_stddev(at.result.item(), 2 + tokens / 32),
                                  wide.error_stddev(1, static_cast<double>(at.values[0].size(2)))));
  };
  const auto gradient_stddev = [=](const Operands& at) {
    const auto terms = static_cast<double>(at.result.size(2));
    const Tensor doubts = floats(at.error_stddevs[0], at.result.shape());
    return Tokens(at.values).map(
        [&](double weight, double q, bool hit, double z, double log_sum, std::int64_t i) {
          return in_quadrature(
              weight * unsampled_stddev(q, data_of<float>(doubts)[i]),
              p.error_stddev(weight * in_quadrature(q, hit ? 1 : 0), 3),
              p.error_stddev(weight * q * (z - log_sum)),
              wide.error_stddev(weight * q * in_quadrature(log_sum, std::sqrt(terms))));
        });
  };
  Node loss{{logits, labels}, [](const Values& in) { return Tokens(in).loss(); }, loss_stddev};
  loss.narrow_roundings = 3;
  Node gradient{loss.inputs, [](const Values& in) { return Tokens(in).gradient(); },
                gradient_stddev};
  gradient.reads_stddevs = true;
  Mistakes{loss, gradient}.add_all(step.setting);
  std::vector<Alternative> alternatives;
  if (step.setting.layout.dp > 1)
    alternatives = {by_data_rank(step, loss, true), by_data_rank(step, loss, false)};
  step.label(add_loss(step, loss), "loss", alternatives);
  return step.add(gradient);
}

}  // namespace goldshard::replay
