// Lion (Chen et al. 2023) steps by the sign of a running mean of the gradient.
#pragma once

#include <string>
#include <vector>

#include <goldshard/optim/rules.hpp>
#include <goldshard/tensor/elementwise.hpp>

struct Lion {
  double lr = 1e-4;
  double beta1 = 0.9;
  double beta2 = 0.99;
  double weight_decay = 0;

  static std::vector<std::string> state_names(const goldshard::WeightInfo& /*info*/) {
    return {"exp_avg"};
  }

  goldshard::Tensor update(goldshard::Update& u) const {
    const goldshard::Tensor g = u.gradient();
    goldshard::Tensor& m = u.state.at("exp_avg");
    const goldshard::Tensor c = beta1 * m + (1 - beta1) * g;
    m = beta2 * m + (1 - beta2) * g;
    const goldshard::Tensor sign = select(greater(c, 0), 1, select(less(c, 0), -1, c));
    return u.weight * (1 - lr * weight_decay) - lr * sign;
  }
};
