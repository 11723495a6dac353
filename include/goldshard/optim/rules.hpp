#pragma once

#include <variant>

namespace goldshard {

/// PyTorch's AdamW, with its defaults.
struct AdamW {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0.01;
};

/// PyTorch's SGD, without dampening or Nesterov's correction.
struct Sgd {
  double lr = 1e-3;
  double momentum = 0;
  double weight_decay = 0;
};

using UpdateRule = std::variant<AdamW, Sgd>;

}  // namespace goldshard
