#pragma once

#include <optional>

#include <goldshard/autodiff/variable.hpp>
#include <goldshard/nn/attention.hpp>

#include "nn/dropper.hpp"

namespace goldshard {

/// q [B, H, T, D]; k [B, H, S, D]; v [B, H, S, E].
struct AttentionInputs {
  Tensor q;
  Tensor k;
  Tensor v;
  AttentionOptions options;
  /// [H, 1, 1], widened. Those of the options are not read.
  std::optional<Tensor> sinks = {};
  /// Whether q, k, v and the output's gradient are known to be finite, so that no block need look.
  bool is_finite = false;

  [[nodiscard]] Shape scores() const { return {q.size(0), q.size(1), q.size(2), k.size(2)}; }
  /// Which of the S positions the queries are.
  [[nodiscard]] std::vector<Range> places() const;
  /// The keys that causality and the window leave to a query.
  [[nodiscard]] Range keys_of(std::int64_t query) const;
  /// Booleans that broadcast to that part of the scores.
  [[nodiscard]] Tensor visible(const Slice& part) const;
};

/// The formula of attention, on a part of the scores [B, H, T, S]. The plain version is one block
/// of all of them.
class AttentionBlock {
 public:
  /// For each query, as [B, H, T, 1]: its largest score, and the sum of its exponentials. A sink
  /// counts in both.
  struct Rows {
    Tensor top;
    Tensor total;
  };
  /// The terms that lie in the block, and each query's Σ p·dp.
  struct Backward {
    Sum dq;
    Sum dk;
    Sum dv;
    Tensor centre;
  };

  /// Without the `rows` of all queries, the part must hold every key that its own queries see.
  AttentionBlock(const AttentionInputs& in, const Slice& part, const Rows* rows = nullptr);

  [[nodiscard]] const Rows& rows() const { return rows_; }
  [[nodiscard]] Tensor output() const;
  /// The arguments are of all queries. `centres` is needed unless the part holds every such key.
  [[nodiscard]] Backward backward(const Tensor& output_gradient,
                                  const Tensor* centres = nullptr) const;

 private:
  [[nodiscard]] Tensor of_queries(const Tensor& x) const;

  Slice part_;
  Tensor q_;
  Tensor k_;
  Tensor v_;
  bool is_finite_;
  double scale_;
  Tensor visible_;
  Dropper drop_;
  std::optional<Tensor> tanh_;  // With a cap.
  Rows rows_;
  Tensor p_;
};

/// The terms of the sinks' gradient [H], from the rows and the centres of all queries.
[[nodiscard]] Sum sinks_gradient(const Tensor& sinks, const AttentionBlock::Rows& rows,
                                 const Tensor& centres);

/// Of booleans [..., T, S] for one head: from the first key that a query sees to the last, or else
/// the first key alone.
[[nodiscard]] Range seen_keys(const Tensor& visible);

/// More queries than the first go in blocks of the second.
inline constexpr std::int64_t long_queries = 256;
inline constexpr std::int64_t queries_in_a_block = 96;

struct Attended {
  Tensor output;
  std::function<std::vector<Sum>(const Tensor&)> backward;
};

/// One block, whose probabilities are kept for backward.
[[nodiscard]] Attended attend_at_once(const AttentionInputs& in);
/// The same bits in memory that is linear in T and S. Backward computes the probabilities again.
[[nodiscard]] Attended attend_in_blocks(AttentionInputs in, std::int64_t queries_at_once);

}  // namespace goldshard
