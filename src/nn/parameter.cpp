#include <goldshard/nn/parameter.hpp>

#include <cmath>
#include <utility>

#include "autodiff/node.hpp"
#include "core/meter.hpp"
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

// What is left of a weight under ZeRO-3. The tape refers to it too.
struct KeptRows {
  Range range;
  DType dtype;
  std::function<Tensor(const Tensor&)> gather;
  Tensor master = {};
  std::weak_ptr<const Tensor> gathered = {};

  [[nodiscard]] Tensor whole() const {
    const Metered metered(MemoryUse::state);
    const auto known = gathered.lock();
    return known ? *known : gather(cast(master, dtype));
  }
};

struct Parameter::State {
  std::string name;
  ParameterOptions options;
  Slice slice;
  DType dtype;
  Tensor master;
  Variable variable;
  std::shared_ptr<KeptRows> rows = nullptr;  // Then `master` is empty.

  // Lets go of the weight, but not of its shape and dtype.
  void release() const { Node::of(variable)->value = full(slice.local_shape(), NAN, dtype); }
};

Parameter::Parameter(std::string name, const Tensor& value, ParameterOptions options) {
  const DType dtype = options.dtype.value_or(value.dtype());
  if (!is_float(dtype)) refuse("Parameter \"", name, "\": needs a float dtype, not ", dtype);
  if (is_fp8(dtype)) refuse("Parameter \"", name, "\": needs 16 bits or more, not ", dtype);
  Slice slice = options.slice.value_or(Slice(value.shape()));
  options.split_over = without_trivial(options.split_over);
  options.summed_over = without_trivial(options.summed_over);
  for (const GroupRef& split : options.split_over) {
    for (const GroupRef& summed : options.summed_over) {
      if (!overlap(split, summed)) continue;
      refuse("Parameter \"", name, "\": the world ranks ", shared_members(split, summed),
             " are in both split_over and summed_over, but hold either other elements or the same "
             "ones");
    }
  }
  state_ = std::make_shared<State>(
      State{std::move(name), std::move(options), std::move(slice), dtype, {}, Variable(Tensor())});
  Node& node = *Node::of(state_->variable);
  node.name = text("the parameter \"", state_->name, '"');
  node.is_of_parameter = true;
  for (const GroupRef& group : state_->options.split_over)
    node.crossings.push_back({group, Held::whole, Held::parts});
  for (const GroupRef& group : state_->options.summed_over)
    node.crossings.push_back({group, Held::whole, Held::copies, state_->options.equal_terms});
  assign(value);
  if (state_->options.frozen) Masters::freeze(*this);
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
  if (state_->rows)
    refuse("Parameter \"", name(), "\": Zero3 has shared out its master; use held()");
  return state_->master;
}

Shard Parameter::held() const {
  if (!state_->rows) return {state_->master, slice()};
  return {state_->rows->master, slice().narrow(0, state_->rows->range)};
}

Tensor Parameter::value() const {
  return static_cast<const Variable&>(*this).value();
}

Parameter::operator const Variable&() const {
  if (state_->rows && state_->rows->gathered.expired())
    refuse("Parameter \"", name(),
           "\": Zero3 has shared it out; use it while a Gathered of it lives");
  return state_->variable;
}

void Parameter::assign(const Tensor& master) const {
  if (master.shape() != slice().local_shape() || !is_float(master.dtype())) {
    refuse("Parameter \"", name(), "\": needs floats of shape ", slice().local_shape(), ", not ",
           describe(master));
  }
  Node::of(state_->variable)->claim();
  if (state_->rows)
    return Masters::assign_rows(*this, goldshard::slice(master, 0, state_->rows->range));
  state_->master = contiguous(cast(master, wide_dtype(state_->dtype)));
  Node::of(state_->variable)->value = cast(state_->master, state_->dtype);
}

std::optional<Sum> Parameter::grad_terms() const {
  if (options().frozen) return std::nullopt;
  Node::of(state_->variable)->claim();
  std::optional<Sum> terms = Node::of(state_->variable)->gradient;
  for (const GroupRef& group : options().summed_over) {
    terms = terms.value_or(Sum::zero(slice().local_shape())).partial_over(group);
  }
  return terms;
}

Tensor Parameter::grad() const {
  if (options().frozen) refuse("Parameter \"", name(), "\": it is frozen, so it has no gradient");
  const Sum terms = grad_terms().value_or(Sum::zero(slice().local_shape()));
  check_input_gradient(*Node::of(state_->variable), held().value, terms, wide_dtype(state_->dtype));
  return terms.round(wide_dtype(state_->dtype), {.tag = name()});
}

void Parameter::clear_grad() const {
  state_->variable.clear_grad();
}

void detail::Masters::forget(const Parameter& parameter) {
  Tensor& master = parameter.state_->master;
  if (master.dtype() != parameter.value().dtype()) master = full(master.shape(), NAN);
}

// To autodiff it becomes a constant, which still knows of the groups that it is split over.
void Masters::freeze(const Parameter& parameter) {
  parameter.clear_grad();
  parameter.state_->options.frozen = true;
  node(parameter).needs_gradient = node(parameter).is_of_parameter = false;
}

void freeze(const Parameters& parameters) {
  for (const Parameter& parameter : parameters) {
    if (parameter.options().frozen || Masters::node(parameter).optimizers == 0) continue;
    refuse("freeze: an optimizer already trains \"", parameter.name(),
           "\"; freeze it before making the optimizer");
  }
  for (const Parameter& parameter : parameters) Masters::freeze(parameter);
}

Node& Masters::node(const Parameter& parameter) {
  return *Node::of(parameter.state_->variable);
}

void Masters::keep_rows(const Parameter& parameter, Range rows,
                        std::function<Tensor(const Tensor&)> gather) {
  Parameter::State& state = *parameter.state_;
  state.rows = std::make_shared<KeptRows>(KeptRows{rows, state.dtype, std::move(gather)});
  parameter.assign(std::exchange(state.master, Tensor()));
  node(parameter).fetch = [kept = state.rows] { return kept->whole(); };
  state.release();
}

bool Masters::keeps_rows(const Parameter& parameter) {
  return parameter.state_->rows != nullptr;
}

void Masters::assign_rows(const Parameter& parameter, const Tensor& rows) {
  KeptRows& kept = *parameter.state_->rows;
  if (!kept.gathered.expired())
    refuse("Parameter \"", parameter.name(),
           "\": cannot change while it is Gathered; end that scope first");
  kept.master = clone(cast(rows, wide_dtype(kept.dtype)));
}

Gathered::Gathered(const Parameters& parameters) {
  for (const Parameter& parameter : parameters) {
    const std::shared_ptr<Parameter::State>& state = parameter.state_;
    if (!state->rows) continue;
    std::shared_ptr<const Tensor> whole = state->rows->gathered.lock();
    if (!whole) {
      whole = {new Tensor(state->rows->whole()), [state](const Tensor* last) {
                 state->release();
                 state->rows->gathered.reset();  // Or this function would keep `state` for ever.
                 delete last;
               }};
      state->rows->gathered = whole;
      Node::of(state->variable)->value = *whole;
    }
    holds_.push_back(whole);
  }
}

Parameters operator+(Parameters a, const Parameters& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

}  // namespace goldshard
