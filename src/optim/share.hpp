#pragma once

#include <utility>

#include <goldshard/optim/optimizer.hpp>

namespace goldshard {

/// The part of one parameter that this rank updates. Here that is all of it; zero.cpp has the rest.
class Share {
 public:
  Share(Parameter parameter, Group data)
      : parameter_(std::move(parameter)), data_(std::move(data)) {}
  Share(const Share&) = delete;
  Share& operator=(const Share&) = delete;
  virtual ~Share() = default;

  [[nodiscard]] const Parameter& parameter() const { return parameter_; }
  /// Whether other ranks own all of it.
  [[nodiscard]] virtual bool is_foreign() const { return false; }
  [[nodiscard]] virtual Slice slice() const { return parameter_.slice(); }

  /// This rank's part of the gradient, given its own `terms`. Collective.
  [[nodiscard]] virtual Tensor reduce(const Sum& terms) const;
  /// The terms that this part of the gradient adds to the square of the global norm, in which
  /// every element of the model counts once.
  [[nodiscard]] virtual Sum squares(const Tensor& gradient, const Group& stages) const;
  [[nodiscard]] virtual Tensor weight() const { return parameter_.master(); }
  /// Gives the parameter the ranks' new parts. Collective.
  virtual void publish(const Tensor& weight) const { parameter_.assign(weight); }

 protected:
  [[nodiscard]] const Group& data() const { return data_; }

 private:
  Parameter parameter_;
  Group data_;
};

}  // namespace goldshard
