// The formula of attention, one head at a time and in blocks of queries. Its errors are those of an
// eager kernel, which stores every step, and those of a fused one. A sink is one more key, whose
// score is given and whose value is zero.

#include <algorithm>
#include <cmath>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>
#include <goldshard/tensor/views.hpp>
#include <utility>

#include "core/indexing.hpp"
#include "judge/bounds/rules.hpp"
#include "judge/bounds/softmax.hpp"
#include "judge/ops/activations.hpp"
#include "judge/ops/attention.hpp"
#include "judge/progress.hpp"
#include "judge/statistics/arrays.hpp"
#include "nn/attention_block.hpp"

namespace goldshard {
namespace {

// A block has about 2^17 scores, but fewer queries would not pay for the work on its keys.
std::int64_t queries_at_once(std::int64_t keys) {
  return std::max<std::int64_t>((1 << 17) / keys, 48);
}

// Each result in parts, to be joined along the first axis.
using Parts = std::map<std::string, std::vector<Bounded>>;

// What f32 keeps of the scores once `huge` is added. One that is near a tie may round either way.
// If it can be the top one, then its row may choose other keys, and all of that row is as
// uncertain.
Bounded left_beside(double huge, const Bounded& scores) {
  const auto left = [&](double sign) {
    const auto moved = [=](const bounds::Number& n) { return n.value + sign * bounds::reach(n); };
    return cast(scores.tensor<float>(moved) + huge - huge, DType::f64);
  };
  const auto top_of = [&](const Tensor& x) {
    return contiguous(broadcast_to(unsqueeze(max(x, -1), -1), scores.shape()));
  };
  const Tensor low = left(-1);
  const Tensor high = left(1);
  const Tensor jumps = top_of(select(greater_equal(high, top_of(low)), high - low, 0));
  const Tensor values = contiguous(left(0));
  return {scores.shape(),
          [value = data_of<double>(values), jump = data_of<double>(jumps)](std::int64_t i) {
            return bounds::Number{value[i], jump[i], jump[i] * jump[i] / 4};
          }};
}

// Where a kernel may find the largest score of a row.
Tensor may_be_top(const Bounded& scores) {
  const auto moved = [&](double sign) {
    return scores.tensor(
        [=](const bounds::Number& n) { return n.value + sign * bounds::reach(n); });
  };
  return greater_equal(moved(1), unsqueeze(max(moved(-1), -1), -1));
}

class Formula {
 public:
  explicit Formula(const OpCall& call)
      : call_(call),
        at_(call),
        dtype_(call.dtype_of("q")),
        scale_(bounds::held_as(at_.scale(), dtype_)),
        with_keys_(with_inherited()) {}

  [[nodiscard]] Results of_head(std::int64_t sample, std::int64_t head) const {
    const Tensor all_q = at_.of_head("q", sample, head);
    const Tensor all_k = at_.of_head("k", sample, head);
    const Tensor all_v = at_.of_head("v", sample, head);
    const bool has_gradients = call_.has(upstream_name);
    const Tensor all_dy = has_gradients ? at_.of_head(upstream_name, sample, head) : all_q;
    const std::int64_t rows = queries_at_once(all_k.size(0));
    const std::int64_t blocks = ceil_div(all_q.size(0), rows);
    bounds::Product dk(has_gradients ? all_k.shape() : Shape{0}, blocks, with_keys_);
    bounds::Product dv(has_gradients ? all_v.shape() : Shape{0}, blocks, form());
    const Bounded sink = sink_of(head);
    Parts parts;
    for (std::int64_t first = 0; first < all_q.size(0); first += rows) {
      if (call_.is_probe && first > 0) break;
      Progress::note((sample * at_.scores[1] + head) * all_q.size(0) + first,
                     numel(without_axis(at_.scores, -1)), "queries");
      const bounds::OneOfBlocks one(static_cast<double>(blocks));
      const Range queries{first, std::min(first + rows, all_q.size(0))};
      const Tensor bias = at_.bias(sample, head, queries);
      const Range seen = seen_keys(not_equal(bias, -HUGE_VAL));
      const Tensor k = slice(all_k, 0, seen);
      const Tensor v = and_sink(slice(all_v, 0, seen));
      const Bounded q(slice(all_q, 0, queries));

      // 1. The scores.
      const Factor keys_transposed(transpose(k));
      const Bounded product = over_features(q, keys_transposed, with_keys_);
      const Bounded raw = scaled(product, q, keys_transposed);
      const std::optional<double> cap = call_.settings.softcap;
      const Curve capped = cap ? soft_cap({dtype_}, raw, *cap) : Curve{raw, 1.0};

      // 2. The probabilities, and the mean of the values by them.
      const Bounded scores =
          and_sink(biased(cap ? keep(capped.value) : raw, slice(bias, 1, seen)), sink);
      const bounds::Softmax softmax(scores, dtype_);
      const std::optional<Bounded> factors = dropout(sample, head, queries, seen);
      const auto dropped = [&](const Bounded& x) {
        return factors ? keep(x * and_sink(*factors, 1.0)) : x;
      };
      const Bounded out = factors ? matmul(dropped(keep(softmax.shares())), Bounded(v), form())
                                  : softmax.mean_of(v, and_sink(k), form());
      if (call_.wants("out")) parts["out"].push_back(out);
      if (call_.extras.contains("lse")) parts["lse"].push_back(softmax.log_sum());
      if (!has_gradients) continue;

      // 3. The probabilities once more. Fused kernels compute the scores again, and subtract the
      //    lse that they kept in f32.
      const Bounded dy(slice(all_dy, 0, queries));
      const Bounded p = keep(again(softmax, product, sink));

      // 4. ds = p · (dp - Σ p · dp). Fused kernels get that sum from the stored result, as
      //    Σ dy · out.
      const Bounded dp = dropped(keep(over_features(dy, Factor(transpose(v)), form())));
      const Bounded weighted =
          form().understates ? Bounded(zeros({1, 1})) : keep(softmax.unbalanced() * dp);
      const Bounded centre = keep(with_errors(row_sum(dy * keep(out)), row_sum(weighted)));
      Bounded ds = p * (dp - centre);
      ds = keep(form().understates ? ds : with_errors(ds, keep(exactly(weighted))));
      Bounded shares = dropped(p);
      if (has_sinks_) {
        // Eager code with sinks subtracts the largest score itself. Autograd then gives that one
        // -Σ ds as well, which is 0 only without rounding.
        const Bounded left = with_errors(row_sum(keep(exactly(ds))),
                                         exactly(centre) * row_sum(softmax.unbalanced()));
        ds = select(may_be_top(scores), keep(with_errors(ds, left)), ds);
        // Some kernels multiply a row by sigmoid(lse - sink). The sink's share is then 1 minus
        // that.
        parts["sinks.grad"].push_back(
            with_errors(slice(ds, 1, {seen.size(), seen.size() + 1}), exactly(centre) * 1.0));
        for (Bounded* x : {&ds, &shares}) *x = slice(*x, 1, {0, seen.size()});
      }
      if (call_.extras.contains("mask.grad")) parts["mask.grad"].push_back(over_all_keys(ds, seen));
      if (cap) ds = keep(keep(ds) * capped.slope);
      ds = times_scale(ds);

      // 5. The gradients of the inputs.
      parts["q.grad"].push_back(matmul(ds, Bounded(k), with_keys_));
      dk.add({ds, true}, q, seen.begin);
      dv.add({shares, true}, dy, seen.begin);
    }
    Results results;
    for (const auto& [name, all] : parts) results.emplace(name, concatenate(all));
    if (has_gradients) results.insert({{"k.grad", dk.result()}, {"v.grad", dv.result()}});
    return results;
  }

  // Empties `parts`, which has a part for each head.
  [[nodiscard]] Results joined(Parts& parts) const {
    Results all;
    for (auto& [name, heads] : parts) {
      Bounded x = concatenate(std::exchange(heads, {}));
      const Shape shape = with_size(
          at_.by_head(name == "k.grad" || name == "v.grad" ? "k" : "q").shape(), 3, x.shape()[1]);
      if (name == "sinks.grad") {
        const Tensor targets = broadcast_to(reshape(arange(shape[1]), {shape[1], 1, 1}), shape);
        all.emplace(name, scatter_sum(x, targets, {shape[1]}, form()));
        continue;
      }
      if (name == "lse" || name == "mask.grad") {
        all.emplace(name, reshape(x, name == "lse" ? without_axis(shape, 3) : at_.scores));
        continue;
      }
      if (const std::int64_t group = at_.scores[1] / shape[1]; group > 1)
        x = sum(keep(reshape(x, {shape[0], shape[1], group, shape[2], shape[3]})), 2,
                {form().rounding, group});
      all.emplace(name, x.viewed([&](const Tensor& t) { return at_.swapped(reshape(t, shape)); }));
    }
    return all;
  }

 private:
  [[nodiscard]] Bounded keep(const Bounded& x) const { return stored(x, dtype_); }

  // Fused kernels multiply it by log2(e), and eager ones may cast it to the dtype of the scores.
  [[nodiscard]] Bounded sink_of(std::int64_t head) const {
    if (!has_sinks_) return -HUGE_VAL;
    const Bounded sink = slice(call_.operand("sinks"), 0, {head, head + 1}) * 1.0;
    return call_.dtype_of("sinks") == dtype_ ? sink : keep(sink);
  }

  // With the sink's column, if there is a sink; and keys or values with its row of zeros.
  [[nodiscard]] Bounded and_sink(const Bounded& x, const Bounded& last) const {
    return has_sinks_ ? bounds::concatenate({x, broadcast(last, {x.shape()[0], 1})}, 1) : x;
  }
  [[nodiscard]] Tensor and_sink(const Tensor& x) const {
    return has_sinks_ ? concatenate({x, zeros({1, x.size(1)}, DType::f64)}, 0) : x;
  }

  [[nodiscard]] const bounds::SumForm& form() const { return call_.placement.sums; }

  // Context ranks split the sums over positions, and none splits those over features.
  [[nodiscard]] static Bounded over_features(const Bounded& a, const Factor& b,
                                             bounds::SumForm whole) {
    if (whole.understates) return Bounded(bounds::plain_product(a.value(), b(b.held.value())));
    whole.parts = 1;
    return matmul(a, b, whole);
  }

  // The errors that q and k come with count as coarser roundings, like those of the worst token.
  [[nodiscard]] bounds::SumForm with_inherited() const {
    double share = 0;
    double score = std::abs(at_.scale()) * std::sqrt(call_["q"].size(3));  // Its usual size.
    for (const auto& [name, stddev] : call_.placement.stddevs) {
      if (name != "q" && name != "k") continue;
      const Tensor& x = call_[name];
      const auto of_tokens = [&](const Tensor& t) {
        return arrays::row_rms(reshape(t, {x.size(0) * x.size(1), -1}));
      };
      score *= arrays::norm(x) / std::sqrt(x.numel());
      if (stddev.ndim() > 0)
        share = std::hypot(share, arrays::largest(of_tokens(stddev) / of_tokens(x)));
    }
    // What samples miss of an exponential grows with the square of its argument's error.
    if (call_.placement.is_sampled) share *= std::min(16 * share * score, 1.0);
    bounds::SumForm coarser = form();
    coarser.rounding.unit = std::hypot(coarser.rounding.unit, std::sqrt(1.5) * share);
    return coarser;
  }

  // It only adds errors. In a 16-bit step that adds no mask, they are lost beside the roundings of
  // the scores.
  [[nodiscard]] Bounded again(const bounds::Softmax& softmax, const Bounded& product,
                              const Bounded& sink) const {
    if (form().understates || (call_.placement.dtype && dtype_ != DType::f32))
      return softmax.shares();
    const Bounded lse(softmax.true_log_sum());
    const Bounded scores = and_sink(product * scale_, sink);
    return softmax.shares() * within_keys(exp(error_of(scores) + error_of(lse + 0.0)));
  }

  // What dropout multiplies that block of probabilities by.
  [[nodiscard]] std::optional<Bounded> dropout(std::int64_t sample, std::int64_t head,
                                               Range queries, Range keys) const {
    DropoutOptions options = call_.settings.dropout;
    if (options.probability == 0) return std::nullopt;
    options.slice = Slice(at_.scores)
                        .with(0, Range{sample, sample + 1})
                        .with(1, Range{head, head + 1})
                        .with(2, queries)
                        .with(3, keys);
    const Tensor kept = dropout_mask(options.slice->local_shape(), options);
    return Bounded(reshape(kept, {queries.size(), keys.size()})) *
           bounds::held_as(1 / (1 - options.probability), dtype_);
  }

  [[nodiscard]] Bounded over_all_keys(const Bounded& x, Range seen) const {
    const auto none = [&](std::int64_t keys) { return zeros({x.shape()[0], keys}, DType::f64); };
    return x.settled().viewed([&](const Tensor& t) {
      return concatenate({none(seen.begin), t, none(at_.scores[3] - seen.end)}, 1);
    });
  }

  // A row that a float mask lowers by 1e30 has an lse that is just its top score. Its probabilities
  // then come out too large by the number of keys, and no more.
  [[nodiscard]] Bounded within_keys(const Bounded& factor) const {
    return factor.map([most = static_cast<double>(at_.scores[3])](bounds::Number n) {
      const auto capped = [](double error, double limit) { return error < limit ? error : limit; };
      n = {n.value, capped(n.worst, most), capped(n.variance, most * most),
           capped(n.in_row, most * most), capped(n.in_all, most * most)};
      return n;
    });
  }

  // A power of two changes no digit.
  [[nodiscard]] bool scale_rounds() const {
    int exponent = 0;
    return std::abs(std::frexp(at_.scale(), &exponent)) != 0.5;
  }

  // In f16, a power of two can still push digits out of the dtype's range.
  [[nodiscard]] Bounded times_scale(const Bounded& x) const {
    if (scale_rounds()) return keep(x * scale_);
    if (dtype_ != DType::f16) return x * scale_;
    const bounds::Rounding underflow{0, bounds::storing(dtype_).floor};
    return (x * scale_).map([=](const bounds::Number& n) { return rounded(n, underflow, 0); });
  }

  // Kernels scale the stored product, or the queries. What the keys share then moves a whole row
  // of scores alike, which softmax ignores.
  [[nodiscard]] Bounded scaled(const Bounded& product, const Bounded& q, const Factor& keys) const {
    Bounded after = times_scale(keep(product));
    if (!scale_rounds() || form().understates) return after;
    const Bounded before = keep(over_features(keep(q * at_.scale()), keys, with_keys_));
    return {after.shape(), [late = after.numbers(), early = before.numbers()](std::int64_t i) {
              bounds::Number n = late[i];
              n.worst = std::max(n.worst, early[i].worst);
              n.variance = std::max(n.variance, early[i].variance);
              return n;
            }};
  }

  [[nodiscard]] Bounded biased(const Bounded& scores, const Tensor& bias) const {
    const bool adds = call_.has("mask") && is_float(call_["mask"].dtype());
    Bounded total = adds ? select(equal(bias, 0), scores, keep(scores + Bounded(bias))) : scores;
    if (const std::optional<double> keyless = call_.settings.keyless)
      total = select(equal(bias, *keyless), left_beside(*keyless, scores), total);
    return select(equal(bias, -HUGE_VAL), -HUGE_VAL, total);
  }

  const OpCall& call_;
  AttentionCall at_;
  bool has_sinks_ = call_.has("sinks");
  DType dtype_;
  Bounded scale_;
  bounds::SumForm with_keys_;  // For products that have q or k as a factor.
};

}  // namespace

Results attention_formula(const OpCall& call) {
  if (call["q"].numel() == 0 || call["v"].numel() == 0) return {};
  const Shape scores = AttentionCall(call).scores;
  const Formula formula(call);
  const std::int64_t blocks =
      scores[0] * scores[1] * ceil_div(scores[2], queries_at_once(scores[3]));
  if (call.is_probe) return blocks < 8 ? Results() : formula.of_head(0, 0);
  std::vector<Results> heads(scores[0] * scores[1]);
  parallel_for(std::ssize(heads), 1, [&](Range one) {
    heads[one.begin] = formula.of_head(one.begin / scores[1], one.begin % scores[1]);
  });
  Parts parts;
  for (Results& head : heads) {
    for (const auto& [name, x] : std::exchange(head, {})) parts[name].push_back(x);
  }
  return formula.joined(parts);
}

}  // namespace goldshard
