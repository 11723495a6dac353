#include <goldshard/nn/parameter.hpp>

#include <cmath>

#include "autodiff/node.hpp"
#include "core/rounding.hpp"
#include "nn/masters.hpp"
#include "tensor/group_set.hpp"
#include "tensor/strided.hpp"
#include "tensor/widening.hpp"

namespace goldshard {
namespace {

std::vector<GroupRef> without_trivial(const std::vector<GroupRef>& groups) {
  std::vector<GroupRef> kept;
  for (const GroupRef& group : groups) insert(kept, group);
  return kept;
}

}  // namespace

struct Parameter::State {
  std::string name;
  ParameterOptions options;
  Slice slice;
  DType dtype;
  Tensor master;
  Variable variable;
};

Parameter::Parameter(std::string name, const Tensor& value, ParameterOptions options) {
  const DType dtype = options.dtype.value_or(value.dtype());
  if (!is_float(dtype)) refuse("Parameter \"", name, "\": needs a float dtype, not ", dtype);
  if (is_fp8(dtype)) refuse("Parameter \"", name, "\": needs 16 bits or more, not ", dtype);
  Slice slice = options.slice.value_or(Slice(value.shape()));
  options.split_over = without_trivial(options.split_over);
  options.summed_over = without_trivial(options.summed_over);
  state_ = std::make_shared<State>(
      State{std::move(name), std::move(options), std::move(slice), dtype, {}, Variable(Tensor())});
  Node& node = *Node::of(state_->variable);
  node.name = text("the parameter \"", state_->name, '"');
  node.is_of_parameter = true;
  for (const GroupRef& group : state_->options.split_over)
    node.crossings.push_back({group, Held::whole, Held::parts});
  for (const GroupRef& group : state_->options.summed_over)
    node.crossings.push_back({group, Held::whole, Held::copies});
  assign(value);
}

const std::string& Parameter::name() const {
  return state_->name;
}
const Slice& Parameter::slice() const {
  return state_->slice;
}
const ParameterOptions& Parameter::options() const {
  return state_->options;
}
Tensor Parameter::master() const {
  return state_->master;
}
Tensor Parameter::value() const {
  return state_->variable.value();
}
Parameter::operator const Variable&() const {
  return state_->variable;
}

void Parameter::assign(const Tensor& master) const {
  if (master.shape() != slice().local_shape() || !is_float(master.dtype())) {
    refuse("Parameter \"", name(), "\": needs floats of shape ", slice().local_shape(), ", not ",
           describe(master));
  }
  Node::of(state_->variable)->claim();
  state_->master = contiguous(cast(master, wide_dtype(state_->dtype)));
  Node::of(state_->variable)->value = cast(state_->master, state_->dtype);
}

std::optional<Sum> Parameter::grad_terms() const {
  Node::of(state_->variable)->claim();
  std::optional<Sum> terms = Node::of(state_->variable)->gradient;
  for (const GroupRef& group : options().summed_over) {
    terms = terms.value_or(Sum::zero(master().shape())).partial_over(group);
  }
  return terms;
}

Tensor Parameter::grad() const {
  const Sum terms = grad_terms().value_or(Sum::zero(master().shape()));
  check_input_gradient(*Node::of(state_->variable), terms, master().dtype());
  return terms.round(master().dtype(), {.tag = name()});
}

void Parameter::clear_grad() const {
  state_->variable.clear_grad();
}

void detail::Masters::forget(const Parameter& parameter) {
  Tensor& master = parameter.state_->master;
  if (master.dtype() != parameter.value().dtype()) master = full(master.shape(), NAN);
}

Parameters operator+(Parameters a, const Parameters& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

}  // namespace goldshard
