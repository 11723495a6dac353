#pragma once

#include <functional>
#include <mutex>

#include <goldshard/tensor/sum.hpp>

#include "tensor/estimates.hpp"
#include "tensor/scratch.hpp"
#include "tensor/strided.hpp"

// Results that are made a block at a time, from operands that are too large to hold whole. Blocks
// are runs of elements in row-major order, and any thread may bring one.
namespace goldshard {

class TensorInBlocks {
 public:
  TensorInBlocks(Shape shape, DType dtype) : all_(allocate<std::byte>(std::move(shape), dtype)) {}

  void put(std::int64_t first, const Tensor& block) const;
  /// Once every element has been put.
  [[nodiscard]] const Tensor& tensor() const { return all_.tensor; }

 private:
  Fresh<std::byte> all_;
};

/// A sum that keeps its estimates, and none of its operands. The few elements that those leave
/// undecided have their addends computed again. No operand may be f64.
class SumInBlocks {
 public:
  explicit SumInBlocks(Shape shape);

  /// Blocks may overlap.
  void add(std::int64_t first, const Sum& block);
  /// `again(i)` must have all the addends of the i-th run of `run` elements.
  [[nodiscard]] Sum finish(std::int64_t run, std::function<Sum(std::int64_t)> again) const;

 private:
  Shape shape_;
  Scratch<double> memory_;
  Estimates estimates_;
  std::mutex mutex_;
};

/// While it lives, this thread's products count as `flops` in `matmul_flops`, however they are cut
/// up, shared among threads, skipped or repeated.
class CountedAs {
 public:
  explicit CountedAs(std::int64_t flops);
  ~CountedAs();
  CountedAs(const CountedAs&) = delete;
  CountedAs& operator=(const CountedAs&) = delete;

 private:
  std::int64_t total_;
};

}  // namespace goldshard
