#pragma once

#include <utility>

#include <goldshard/comm/collectives.hpp>
#include <goldshard/nn/parameter.hpp>
#include <goldshard/optim/optimizer.hpp>
#include <goldshard/parallel/groups.hpp>

#include "tensor/group_set.hpp"

namespace goldshard {

/// Whether the other ranks of `groups.expert` hold other parts of it.
[[nodiscard]] inline bool is_expert(const Parameter& parameter, const ParallelGroups& groups) {
  return contains(parameter.options().split_over, groups.expert);
}

/// The ranks that hold the same values, and apply them to other tokens.
[[nodiscard]] inline const Group& replicas_of(const Parameter& parameter,
                                              const ParallelGroups& groups) {
  return is_expert(parameter, groups) ? groups.expert_data : groups.data;
}

[[nodiscard]] inline WeightInfo info_of(const Parameter& parameter) {
  return {parameter.name(), parameter.slice().global_shape()};
}

/// The part of one parameter that this rank updates. Here that is all of it; zero.cpp has the rest.
class Share {
 public:
  Share(Parameter parameter, Group data)
      : parameter_(std::move(parameter)), data_(std::move(data)) {}
  Share(const Share&) = delete;
  Share& operator=(const Share&) = delete;
  virtual ~Share() = default;

  [[nodiscard]] const Parameter& parameter() const { return parameter_; }
  /// Its replicas.
  [[nodiscard]] const Group& data() const { return data_; }
  /// Of its master and its gradient.
  [[nodiscard]] DType dtype() const { return parameter_.held().value.dtype(); }
  /// Whether each replica updates another part, and whether the others own all of it.
  [[nodiscard]] virtual bool is_part() const { return false; }
  [[nodiscard]] virtual bool is_foreign() const { return false; }
  /// Whether terms of the gradient have gone to their owners since `clear_grad`.
  [[nodiscard]] virtual bool has_travelled() const { return false; }
  virtual void clear_grad() { parameter_.clear_grad(); }
  [[nodiscard]] virtual Slice slice() const { return parameter_.slice(); }

  /// This rank's part of the gradient, given its own `terms`. Collective.
  [[nodiscard]] virtual Tensor reduce(const Sum& terms) const;
  /// The terms that this part of the gradient adds to the square of the global norm, in which
  /// every element of the model counts once.
  [[nodiscard]] Sum squares(const Tensor& gradient, const ParallelGroups& groups) const;

  [[nodiscard]] ParameterState first_state(const UpdateRule& rule) const;
  /// Applies `rule` to this part, and gives the parameter the ranks' new parts. Collective. It runs
  /// on an empty part too, since the rule may ask for the whole.
  void update(const UpdateRule& rule, const Tensor& gradient, double clip,
              ParameterState& state) const;

 protected:
  /// This part of a tensor in the parameter's local shape, and the collective inverse of that.
  [[nodiscard]] virtual Tensor cut(const Tensor& local) const { return local; }
  [[nodiscard]] virtual Tensor join(const Tensor& part, const TagOptions& /*tag*/) const {
    return part;
  }

 private:
  [[nodiscard]] Tensor weight() const;

  Parameter parameter_;
  Group data_;
};

}  // namespace goldshard
