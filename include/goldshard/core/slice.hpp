#pragma once

#include <cstdint>
#include <iosfwd>
#include <string>
#include <vector>

#include <goldshard/core/shape.hpp>

namespace goldshard {

/// Which part of a global tensor a rank holds: a list of ranges on each axis.
///
/// The local tensor is those ranges laid end to end. One range on an axis is an ordinary shard;
/// three describe a rank's part of a fused query, key and value weight.
class Slice {
 public:
  /// All of a scalar.
  Slice() = default;
  /// All of a tensor.
  explicit Slice(Shape global_shape);

  /// This slice, but holding only `ranges` of the global indices on `axis`.
  /// Throws InputError if one lies outside the tensor or two overlap.
  [[nodiscard]] Slice with(int axis, std::vector<Range> ranges) const;
  [[nodiscard]] Slice with(int axis, Range range) const;

  /// The part of this slice that lies at the *local* indices `range` on `axis`.
  [[nodiscard]] Slice narrow(int axis, Range range) const;

  [[nodiscard]] const Shape& global_shape() const { return global_shape_; }
  [[nodiscard]] Shape local_shape() const;
  [[nodiscard]] const std::vector<Range>& ranges(int axis) const;
  [[nodiscard]] bool is_whole() const;

  /// The global coordinates of the local tensor's element number `local_index`, in row-major order.
  [[nodiscard]] Shape global_coordinates(std::int64_t local_index) const;

  friend bool operator==(const Slice&, const Slice&) = default;

 private:
  Shape global_shape_;
  std::vector<std::vector<Range>> ranges_;
};

/// "[0:4, 0:2+6:8] of [4, 12]".
[[nodiscard]] std::string to_string(const Slice& slice);
std::ostream& operator<<(std::ostream& out, const Slice& slice);

}  // namespace goldshard
