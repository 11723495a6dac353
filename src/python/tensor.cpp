// Tensors come in by DLPack, and go out as bytes that Python views in their dtype.

#include <nanobind/ndarray.h>

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <map>

#include <goldshard/tensor/views.hpp>

#include "core/text.hpp"
#include "python/binding.hpp"
#include "tensor/strided.hpp"

namespace goldshard::python {
namespace {

using Array = nb::ndarray<nb::ro, nb::device::cpu>;

// A copy, since the array's owner may write to it.
Tensor copy_of(const Array& array, const std::string& dtype_name) {
  const DType dtype = parse_dtype(dtype_name);
  if (static_cast<std::int64_t>(array.itemsize()) != size_of(dtype))
    refuse("the array's elements are not ", dtype);
  Strided view{
      {std::shared_ptr<void>(), static_cast<const std::byte*>(array.data())}, dtype, {}, {}};
  for (std::size_t axis = 0; axis < array.ndim(); ++axis) {
    view.shape.push_back(static_cast<std::int64_t>(array.shape(axis)));
    view.strides.push_back(array.stride(axis));
  }
  const Computing computing;
  return clone(std::move(view).into_tensor());
}

// By DLPack's code and bits, for arrays that NumPy cannot hold.
std::string dtype_name(const Array& array) {
  const std::map<int, std::string> kinds{{0, "i"}, {1, "u"}, {2, "f"}, {4, "bf"}};
  const std::map<int, std::string> named{
      {6, "bool"}, {10, "f8e4m3"}, {12, "f8e5m2"}, {14, "f8e8m0"}};
  const int code = array.dtype().code;
  if (named.contains(code)) return named.at(code);
  if (!kinds.contains(code)) refuse("DLPack's type code ", code, " is not a dtype of goldshard's");
  return text(kinds.at(code), array.dtype().bits);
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
      .def("__init__", [](Tensor* self, const Array& array,
                          const std::string& dtype) { new (self) Tensor(copy_of(array, dtype)); })
      .def("__init__",
           [](Tensor* self, const Array& array) {
             new (self) Tensor(copy_of(array, dtype_name(array)));
           })
      .def_prop_ro("dtype", [](const Tensor& x) { return to_string(x.dtype()); })
      .def_prop_ro("shape", &Tensor::shape)
      .def("bytes", bytes_of, nb::arg("copy"));
}

}  // namespace goldshard::python
