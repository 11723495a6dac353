// Tensors come in by DLPack, and go out as bytes that Python views in their dtype.

#include <nanobind/ndarray.h>

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include <goldshard/tensor/views.hpp>

#include "core/text.hpp"
#include "python/binding.hpp"
#include "tensor/dlpack.hpp"
#include "tensor/strided.hpp"

namespace goldshard::python {
namespace {

using Array = nb::ndarray<nb::ro, nb::device::cpu>;

Tensor copy_of(const Array& array, DType dtype) {
  if (static_cast<std::int64_t>(array.itemsize()) != size_of(dtype))
    refuse("the array's elements are not ", dtype);
  const Shape shape(array.shape_ptr(), array.shape_ptr() + array.ndim());
  const Shape strides(array.stride_ptr(), array.stride_ptr() + array.ndim());
  const Computing computing;
  return copy_strided(array.data(), dtype, shape, strides);
}

// Unless it `is_copy`, nobody may write to it.
nb::ndarray<nb::numpy, std::uint8_t> bytes_of(const Tensor& x, bool is_copy) {
  auto kept = std::make_unique<Tensor>();
  {
    const Computing computing;
    *kept = is_copy ? clone(x) : contiguous(x);
  }
  auto* data = const_cast<std::uint8_t*>(data_of<std::uint8_t>(*kept));
  const nb::capsule owner(kept.release(),
                          [](void* held) noexcept { delete static_cast<Tensor*>(held); });
  return {data, {static_cast<std::size_t>(x.byte_count())}, owner};
}

}  // namespace

void bind_tensor(nb::module_& module) {
  nb::class_<Tensor>(module, "Tensor")
      .def("__init__",
           [](Tensor* self, const Array& array, const std::string& dtype) {
             new (self) Tensor(copy_of(array, parse_dtype(dtype)));
           })
      .def("__init__",
           [](Tensor* self, const Array& array) {
             const auto [code, bits, lanes] = array.dtype();
             new (self) Tensor(copy_of(array, from_dlpack({code, bits, lanes})));
           })
      .def_static("empty",
                  [](const Shape& shape, const std::string& dtype) {
                    return uninitialized(shape, parse_dtype(dtype));
                  })
      .def_prop_ro("dtype", [](const Tensor& x) { return to_string(x.dtype()); })
      .def_prop_ro("shape", &Tensor::shape)
      .def("bytes", bytes_of, nb::arg("copy"));
  // By their addresses. PyTorch's own test is ten times slower.
  module.def("same_bytes", [](std::uintptr_t a, std::uintptr_t b, std::size_t count) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return count == 0 ||
           std::memcmp(reinterpret_cast<void*>(a), reinterpret_cast<void*>(b), count) == 0;
  });
}

}  // namespace goldshard::python
