// Muon (Jordan et al. 2024) steps along the orthogonalized momentum of each matrix, as in
// torch.optim.Muon. Parameters that are not matrices get AdamW.
#pragma once

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

#include <goldshard/goldshard.hpp>

// Newton-Schulz iterations in bf16, which bring all singular values near 1.
inline goldshard::Tensor orthogonalized(const goldshard::Tensor& matrix) {
  using namespace goldshard;
  if (matrix.size(0) > matrix.size(1)) return transpose(orthogonalized(transpose(matrix)));
  // beta · c + alpha · a b, rounded to bf16 only at the end.
  const auto addmm = [](double beta, const Tensor& c, double alpha, const Tensor& a,
                        const Tensor& b) {
    const Tensor product = Sum::matmul(a, b).round(DType::f32);
    return cast(beta * cast(c, DType::f32) + alpha * product, DType::bf16);
  };
  const Tensor norm =
      Sum::product(matrix, matrix, {0, 1}).round(DType::bf16, {.square_root = true});
  Tensor x = matrix / maximum(norm, 1e-7);
  for (int i = 0; i < 5; ++i) {
    const Tensor gram = matmul(x, transpose(x));
    x = addmm(3.4445, x, 1, addmm(-4.775, gram, 2.0315, gram, gram), x);
  }
  return x;
}

struct Muon {
  double lr = 1e-3;
  double momentum = 0.95;
  double weight_decay = 0.1;

  static std::vector<std::string> state_names(const goldshard::WeightInfo& info) {
    if (info.shape.size() != 2) return goldshard::AdamW::state_names(info);
    return {"momentum_buffer"};
  }

  goldshard::Tensor update(goldshard::Update& u) const {
    using namespace goldshard;
    const Shape& shape = u.info.shape;
    if (shape.size() != 2) return AdamW{.lr = lr, .weight_decay = weight_decay}.update(u);
    const Tensor g = u.gradient();
    Tensor& m = u.state.at("momentum_buffer");
    m = m + (1 - momentum) * (g - m);
    const Tensor nesterov = cast(m - (1 - momentum) * (m - g), DType::bf16);
    const Tensor direction = u.part(orthogonalized(u.whole(nesterov)));
    const double aspect = static_cast<double>(shape[0]) / static_cast<double>(shape[1]);
    return u.weight * (1 - lr * weight_decay) -
           lr * std::sqrt(std::max(1.0, aspect)) * cast(direction, g.dtype());
  }
};
