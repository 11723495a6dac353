#pragma once

#include <cstddef>
#include <cstdint>

#include <goldshard/tensor/tensor.hpp>

#include "tensor/gemm.hpp"

namespace goldshard {

/// Some rows of one matrix of a float tensor [batch..., lines, depth], in their stored dtype.
class MatrixView {
 public:
  MatrixView(const Tensor& x, std::int64_t batch, Range lines);

  [[nodiscard]] std::int64_t count() const { return count_; }
  [[nodiscard]] DType dtype() const { return dtype_; }
  /// Whether each line is an array of f32.
  [[nodiscard]] bool is_plain() const { return dtype_ == DType::f32 && step_ == 1; }

  /// The lines from step `first` on, where they are. `T` must be the stored type.
  template <class T>
  [[nodiscard]] Lines<T> in_place(std::int64_t first) const {
    return {reinterpret_cast<const T*>(data_) + first * step_, count_, line_stride_, step_};
  }

  /// The given steps of the lines, copied as f32 to `scratch`, where they lie without gaps.
  [[nodiscard]] Lines<float> copy(Range steps, float* scratch) const;

 private:
  const std::byte* data_;
  DType dtype_;
  std::int64_t count_;
  std::int64_t line_stride_;
  std::int64_t step_;
};

}  // namespace goldshard
