#pragma once

#include <cstddef>
#include <cstdint>
#include <iosfwd>
#include <memory>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include <goldshard/core/buffer.hpp>
#include <goldshard/core/dtype.hpp>
#include <goldshard/core/shape.hpp>

namespace goldshard {

namespace detail {
struct Strided;
}

/// An immutable n-dimensional array. Copies and views share its memory, across threads too.
class Tensor {
 public:
  /// An empty f32 tensor of shape [0].
  Tensor();

  /// Values in row-major order, each rounded once to `dtype`: `Tensor({2, 2}, {1, 2, 3, 4})`.
  Tensor(Shape shape, const std::vector<double>& values, DType dtype = DType::f32);

  /// A copy of `values`, with the dtype of `T`.
  template <class T>
  [[nodiscard]] static Tensor from_vector(Shape shape, const std::vector<T>& values) {
    if constexpr (std::is_same_v<T, bool>) {  // std::vector<bool> has no data().
      return {std::move(shape), {values.begin(), values.end()}, DType::boolean};
    } else {
      return from_bytes(std::move(shape), dtype_of<T>(), values.data(),
                        static_cast<std::int64_t>(values.size() * sizeof(T)));
    }
  }

  /// A copy of `byte_count` row-major, little-endian bytes.
  [[nodiscard]] static Tensor from_bytes(Shape shape, DType dtype, const void* bytes,
                                         std::int64_t byte_count);

  /// Shares the bytes of `buffer`, or copies them if they are not aligned for `dtype`.
  [[nodiscard]] static Tensor from_buffer(Shape shape, DType dtype, Buffer buffer);

  [[nodiscard]] DType dtype() const;
  [[nodiscard]] const Shape& shape() const;
  [[nodiscard]] int ndim() const;
  [[nodiscard]] std::int64_t size(int axis) const;
  [[nodiscard]] std::int64_t numel() const;
  [[nodiscard]] std::int64_t byte_count() const;

  /// The elements in row-major order. Shares the memory unless this is a view with gaps.
  [[nodiscard]] Buffer buffer() const;

  /// The elements in row-major order, cast to `T`.
  template <class T = double>
  [[nodiscard]] std::vector<T> to_vector() const {
    using Stored = std::conditional_t<std::is_same_v<T, bool>, std::uint8_t, T>;
    std::vector<Stored> values(static_cast<std::size_t>(numel()));
    copy_to(values.data(), dtype_of<T>());
    if constexpr (std::is_same_v<T, bool>) {
      return {values.begin(), values.end()};
    } else {
      return values;
    }
  }

  /// The only element. Throws InputError if there is not exactly one.
  [[nodiscard]] double item() const;

 private:
  friend struct detail::Strided;
  explicit Tensor(std::shared_ptr<const detail::Strided> strided);
  void copy_to(void* destination, DType dtype) const;

  std::shared_ptr<const detail::Strided> strided_;
};

/// "f32[2, 3]".
[[nodiscard]] std::string describe(const Tensor& x);

/// The description and the first values, with enough digits to tell any two apart.
[[nodiscard]] std::string to_string(const Tensor& x);
std::ostream& operator<<(std::ostream& out, const Tensor& x);

[[nodiscard]] Tensor full(const Shape& shape, double value, DType dtype = DType::f32);
[[nodiscard]] Tensor zeros(const Shape& shape, DType dtype = DType::f32);
[[nodiscard]] Tensor ones(const Shape& shape, DType dtype = DType::f32);
/// 0, 1, ..., count - 1.
[[nodiscard]] Tensor arange(std::int64_t count, DType dtype = DType::i64);
[[nodiscard]] Tensor arange(Range range, DType dtype = DType::i64);

/// Rounds once to a float type. To an integer type, integers wrap and floats truncate; a float
/// that does not fit is an InputError.
[[nodiscard]] Tensor cast(const Tensor& x, DType dtype);
/// The same to a float type, but what overflows or is infinite becomes its largest finite value.
[[nodiscard]] Tensor saturating_cast(const Tensor& x, DType dtype);

}  // namespace goldshard
