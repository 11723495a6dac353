#pragma once

#include <cstdint>
#include <vector>

#include <goldshard/tensor/tensor.hpp>

#include "parallel/layout.hpp"

namespace goldshard::graph {

/// So many pieces of one width, such as heads. Tensor ranks get balanced shares of whole pieces.
struct Pieces {
  std::int64_t count;
  std::int64_t width = 1;
  /// Of key and value heads: how many query heads share each. It then lies with the first of them.
  std::int64_t sharers = 1;

  [[nodiscard]] std::int64_t size() const { return count * width; }
};

/// The axes of an activation: [B, T, heads · D], [B, T, heads, D] or [B, heads, T, D].
enum class Form { flat, by_head, heads_first };

/// An activation's features, and how they lie on the tensor ranks.
struct Features {
  /// End to end. A fused projection has several.
  std::vector<Pieces> parts;
  /// Otherwise every rank has them all, and under sequence parallelism only some positions.
  bool is_split = false;
  Form form = Form::flat;

  [[nodiscard]] std::int64_t size() const;
  [[nodiscard]] Shape shape(std::int64_t samples, std::int64_t length) const;
  /// The axis of that shape which ranks split, and the axis of the positions.
  [[nodiscard]] int axis() const { return form == Form::heads_first ? 1 : 2; }
  [[nodiscard]] int position_axis() const { return 3 - axis(); }

  /// The indices along `axis()` that a rank computes.
  [[nodiscard]] std::vector<Range> held(const Layout& layout, int rank) const;
  /// The same, and any key or value head that it borrows.
  [[nodiscard]] std::vector<Range> used(const Layout& layout, int rank) const;

  /// From a flat tensor with some of the features to this form, and back.
  [[nodiscard]] Tensor arrange(const Tensor& flat) const;
  [[nodiscard]] Tensor flatten(const Tensor& x) const;
};

}  // namespace goldshard::graph
