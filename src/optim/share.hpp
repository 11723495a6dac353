#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include <goldshard/optim/optimizer.hpp>

namespace goldshard {

/// The part of one parameter that this rank updates: all of it, or under ZeRO-1 some rows.
class Share {
 public:
  /// `rows` says how many indices of the first axis each rank of `data` owns; a scalar has one.
  Share(Parameter parameter, Group data, std::optional<std::vector<std::int64_t>> rows);

  [[nodiscard]] const Parameter& parameter() const { return parameter_; }
  /// Whether other ranks own all of it.
  [[nodiscard]] bool is_foreign() const;
  [[nodiscard]] Slice slice() const;

  /// This rank's part of the gradient, given its own `terms`. Collective.
  [[nodiscard]] Tensor reduce(const Sum& terms) const;
  /// The terms that this part of the gradient adds to the square of the global norm, in which
  /// every element of the model counts once.
  [[nodiscard]] Sum squares(const Tensor& gradient, const Group& stages) const;
  [[nodiscard]] Tensor weight() const;
  /// Gives the parameter the ranks' new parts. Collective.
  void publish(const Tensor& weight) const;

 private:
  [[nodiscard]] Shape as_rows() const;
  [[nodiscard]] Tensor own_rows(const Tensor& whole) const;

  Parameter parameter_;
  Group data_;
  std::optional<std::vector<std::int64_t>> rows_;
};

/// ZeRO-1's shares of distinct parameters.
[[nodiscard]] std::vector<Share> partition(const Parameters& parameters, const Group& data,
                                           const OptimizerOptions& options);

}  // namespace goldshard
