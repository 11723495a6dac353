#include <goldshard/tensor/tensor.hpp>

#include <algorithm>
#include <numeric>
#include <ostream>

#include <goldshard/tensor/views.hpp>

#include "core/indexing.hpp"
#include "core/text.hpp"
#include "tensor/map.hpp"
#include "tensor/strided.hpp"

namespace goldshard {
namespace {

void check_byte_count(const Shape& shape, DType dtype, std::int64_t byte_count) {
  if (byte_count == numel(shape) * size_of(dtype)) return;
  if (byte_count % size_of(dtype) == 0) {
    refuse("Tensor: shape ", shape, " needs ", numel(shape), " values, but ",
           byte_count / size_of(dtype), " were given");
  }
  refuse("Tensor: ", dtype, shape, " needs ", numel(shape) * size_of(dtype), " bytes, but ",
         byte_count, " were given");
}

}  // namespace

Tensor::Tensor() : Tensor(uninitialized({0}, DType::f32)) {}

Tensor::Tensor(Shape shape, const std::vector<double>& values, DType dtype)
    : Tensor(cast(from_vector(std::move(shape), values), dtype)) {}

Tensor::Tensor(std::shared_ptr<const Strided> strided) : strided_(std::move(strided)) {}

Tensor Tensor::from_bytes(Shape shape, DType dtype, const void* bytes, std::int64_t byte_count) {
  check_byte_count(shape, dtype, byte_count);
  const auto out = allocate<std::byte>(std::move(shape), dtype);
  std::copy_n(static_cast<const std::byte*>(bytes), byte_count, out.data);
  return out.tensor;
}

Tensor Tensor::from_buffer(Shape shape, DType dtype, Buffer buffer) {
  if (reinterpret_cast<std::uintptr_t>(buffer.data.get()) % size_of(dtype) != 0) {
    return from_bytes(std::move(shape), dtype, buffer.data.get(), buffer.size);
  }
  check_byte_count(shape, dtype, buffer.size);
  Shape strides = row_major_strides(shape);
  return Strided{std::move(buffer.data), dtype, std::move(shape), std::move(strides)}.into_tensor();
}

DType Tensor::dtype() const {
  return strided_->dtype;
}
const Shape& Tensor::shape() const {
  return strided_->shape;
}
int Tensor::ndim() const {
  return static_cast<int>(shape().size());
}
std::int64_t Tensor::size(int axis) const {
  return shape()[checked_axis("size", shape(), axis)];
}
std::int64_t Tensor::numel() const {
  return goldshard::numel(shape());
}
std::int64_t Tensor::byte_count() const {
  return numel() * size_of(dtype());
}

Buffer Tensor::buffer() const {
  return {contiguous(*this).strided_->data, byte_count()};
}

double Tensor::item() const {
  if (numel() != 1) refuse("item: ", describe(*this), " does not have exactly one element");
  return to_vector()[0];
}

void Tensor::copy_to(void* destination, DType dtype) const {
  Reader(cast(*this, dtype)).copy({0, numel()}, destination);
}

std::string describe(const Tensor& x) {
  return text(x.dtype(), x.shape());
}

std::string to_string(const Tensor& x) {
  constexpr std::int64_t most = 16;
  const std::int64_t shown = std::min(x.numel(), most);
  std::string out = describe(x) + " {";
  visit_computed(x.dtype(), [&]<class T>(T) {
    Chunk<T> scratch;
    const T* values = Reader(x).read({0, shown}, scratch);
    for (std::int64_t i = 0; i < shown; ++i) out += text(i == 0 ? "" : ", ", values[i]);
  });
  return out + (x.numel() > most ? ", ...}" : "}");
}

std::ostream& operator<<(std::ostream& out, const Tensor& x) {
  return out << to_string(x);
}

Tensor full(const Shape& shape, double value, DType dtype) {
  return broadcast_to(Tensor({}, {value}, dtype), shape);
}

Tensor zeros(const Shape& shape, DType dtype) {
  return full(shape, 0, dtype);
}
Tensor ones(const Shape& shape, DType dtype) {
  return full(shape, 1, dtype);
}

Tensor arange(std::int64_t count, DType dtype) {
  return arange(Range{0, count}, dtype);
}

Tensor arange(Range range, DType dtype) {
  const auto out = allocate<std::int64_t>({range.size()});
  std::iota(out.data, out.data + range.size(), range.begin);
  return cast(out.tensor, dtype);
}

}  // namespace goldshard
