#include <algorithm>
#include <cmath>

#include "support/optimizers.hpp"

namespace goldshard::test {
namespace {

TEST_CASE("AdamW follows the documented sequence of primitives") {
  const AdamW rule{.lr = 0.1, .beta1 = 0.5, .beta2 = 0.75, .eps = 1e-3, .weight_decay = 0.3};
  const Parameter w("w", noise({40}));
  Optimizer optimizer({w}, rule);
  Tensor p = w.master();
  Tensor m = zeros({40});
  Tensor v = m;
  for (int t = 1; t <= 4; ++t) {
    const Tensor g = noise({40}, 1 + t);
    give_gradient(w, g);
    optimizer.step();
    m = m + 0.5 * (g - m);
    v = v * 0.75 + 0.25 * g * g;
    p = p * (1 - 0.1 * 0.3) -
        0.1 / (1 - std::pow(0.5, t)) * (m / (sqrt(v) / std::sqrt(1 - std::pow(0.75, t)) + 1e-3));
    CHECK(same_bits(w.master(), p));
    CHECK(same_bits(optimizer.state().parameters.at("w").tensors.at("exp_avg_sq"), v));
  }
}

TEST_CASE("SGD with momentum and weight decay") {
  const Parameter w("w", full({}, 8));
  Optimizer optimizer({w}, Sgd{.lr = 0.5, .momentum = 0.5, .weight_decay = 0.25});
  for (const double expected : {6.0, 3.25}) {  // The directions are 2 + 2, then 2 + 1.5 + 2.
    give_gradient(w, full({}, 2));
    optimizer.step();
    CHECK(w.master().item() == expected);
  }
  optimizer.set_learning_rate(0);
  give_gradient(w, full({}, 2));
  optimizer.step();
  CHECK(w.master().item() == 3.25);
}

TEST_CASE("no_decay spares the parameters that it names") {
  for (const UpdateRule& rule : {UpdateRule(Sgd{.lr = 0.5, .weight_decay = 0.5}),
                                 UpdateRule(AdamW{.lr = 0.5, .weight_decay = 0.5})}) {
    const Parameters w{{"a", full({}, 8)}, {"b", full({}, 8)}};
    CHECK_REFUSES(Optimizer(w, rule, {.no_decay = {"c"}}), "none of the parameters");
    Optimizer optimizer(w, rule, {.no_decay = {"b"}});
    for (const Parameter& each : w) give_gradient(each, zeros({}));
    optimizer.step();
    CHECK(w[0].master().item() == 6);
    CHECK(w[1].master().item() == 8);
  }
}

TEST_CASE("clipping scales all gradients by one factor, and only downwards") {
  for (const double limit : {1.0, 20.0}) {
    const Parameters w{{"a", zeros({2})}, {"b", zeros({})}};
    Optimizer optimizer(w + w, Sgd{.lr = 1}, {.max_grad_norm = limit});  // Each is listed twice.
    give_gradient(w[0], Tensor({2}, {3, 4}));
    give_gradient(w[1], full({}, 12));
    CHECK(optimizer.step().grad_norm == 13);
    CHECK(relative_error(w[0].master(), Tensor({2}, {-3, -4}) * std::min(1.0, limit / 13)) < 1e-6);
  }
}

TEST_CASE("a loaded state keeps its step count") {
  const AdamW rule{.lr = 0.125, .eps = 0, .weight_decay = 0};
  const Parameter w("w", zeros({}));
  Optimizer first({w}, rule);
  for (int step = 0; step < 3; ++step) {
    give_gradient(w, ones({}));
    first.step();
  }
  Optimizer second({w}, rule);
  second.load_state(first.state());
  give_gradient(w, ones({}));
  second.step();
  CHECK(w.master().item() == doctest::Approx(-0.5));  // A count that restarted would give -0.59.
}

TEST_CASE("settings and states that make no sense are refused") {
  const Parameter w("w", zeros({2}));
  CHECK_REFUSES(Optimizer({w}, AdamW{.beta2 = 1}), "beta2 must be at least 0 and below 1");
  CHECK_REFUSES(Optimizer({w}, Sgd{.lr = NAN}), "lr must be");
  CHECK_REFUSES(Optimizer({w}, Sgd{}, {.loss_scale = 3}), "power of two");
  CHECK_REFUSES(Optimizer({w, {"w", zeros({2})}}, Sgd{}),
                "two different parameters are named \"w\"");
  const OptimizerState other = Optimizer({{"w", zeros({3})}}, AdamW{}).state();
  CHECK_REFUSES(Optimizer({w}, AdamW{}).load_state(other), "but this rank needs [0:2] of [2]");
}

TEST_CASE("a step without an update reports the gradients, and changes no weight or moment") {
  const Parameter weight("weight", Tensor({2}, {3, 4}));
  Optimizer optimizer({weight}, AdamW{});
  backward(weight * constant(Tensor({2}, {6, 8})), ones({2}));
  const StepReport report = optimizer.step({.update = false});
  CHECK(report.grad_norm == 10);
  CHECK(same_bits(report.gradients.at("weight").value, Tensor({2}, {6, 8})));
  CHECK(same_bits(weight.master(), Tensor({2}, {3, 4})));
  CHECK(optimizer.state().parameters.at("weight").step == 0);
}

}  // namespace
}  // namespace goldshard::test
