// Tensors come in by DLPack, and go out as bytes that Python views in their dtype.

#include <nanobind/ndarray.h>

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <bit>
#include <cstring>

#include <goldshard/tensor/views.hpp>

#include "core/text.hpp"
#include "python/binding.hpp"
#include "tensor/dlpack.hpp"
#include "tensor/reader.hpp"
#include "tensor/strided.hpp"

namespace goldshard::python {
namespace {

using Array = nb::ndarray<nb::ro, nb::device::cpu>;

// Unless it `is_copy`, nobody may write to the array meanwhile.
Tensor tensor_of(const Array& array, DType dtype, bool is_copy = true) {
  if (static_cast<std::int64_t>(array.itemsize()) != size_of(dtype))
    refuse("the array's elements are not ", dtype);
  const Shape shape(array.shape_ptr(), array.shape_ptr() + array.ndim());
  const Shape strides(array.stride_ptr(), array.stride_ptr() + array.ndim());
  if (!is_copy && array.size() > 0 && std::bit_cast<Address>(array.data()) % size_of(dtype) == 0) {
    const auto* first = static_cast<const std::byte*>(array.data());
    Strided view{{std::make_shared<Array>(array), first}, dtype, shape, strides};
    if (view.is_contiguous()) return std::move(view).into_tensor();
  }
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

// Between f64 and a narrower float. That is by way of f32, as in PyTorch.
void convert_chunk(Address from, DType given, void* to, DType wanted, Range range) {
  const std::byte* first = at<std::byte>(from) + range.begin * size_of(given);
  if (wanted == DType::f64) return load(first, given, static_cast<double*>(to), range.size());
  if (wanted == DType::f32) return load(first, given, static_cast<float*>(to), range.size());
  Chunk<float> floats;
  load(first, given, floats.data(), range.size());
  store(floats.data(), to, wanted, range.size());
}

void convert(Address from, std::string_view given, Address to, std::string_view wanted,
             std::int64_t count) {
  const std::array dtypes{parse_dtype(given), parse_dtype(wanted)};
  const Computing computing;
  parallel_for(count, elementwise_grain, [&](Range part) {
    for_each_chunk(part, [&](Range range) {
      std::byte* first = at<std::byte>(to) + range.begin * size_of(dtypes[1]);
      convert_chunk(from, dtypes[0], first, dtypes[1], range);
    });
  });
}

bool rounds_to(Address wide, Address real, std::string_view name, std::int64_t count) {
  const DType dtype = parse_dtype(name);
  const IeeeMode mode;
  bool is_same = true;
  for_each_chunk({0, count}, [&](Range range) {
    Chunk<double> rounded;
    convert_chunk(wide, DType::f64, rounded.data(), dtype, range);
    is_same &= std::memcmp(rounded.data(), at<std::byte>(real) + range.begin * size_of(dtype),
                           range.size() * size_of(dtype)) == 0;
  });
  return is_same;
}

}  // namespace

void bind_tensor(nb::module_& module) {
  nb::class_<Tensor>(module, "Tensor")
      .def("__init__",
           [](Tensor* self, const Array& array, const std::string& dtype, bool is_copy) {
             new (self) Tensor(tensor_of(array, parse_dtype(dtype), is_copy));
           })
      .def("__init__",
           [](Tensor* self, const Array& array) {
             const auto [code, bits, lanes] = array.dtype();
             new (self) Tensor(tensor_of(array, from_dlpack({code, bits, lanes})));
           })
      .def_static("empty",
                  [](const Shape& shape, const std::string& dtype) {
                    return uninitialized(shape, parse_dtype(dtype));
                  })
      .def_prop_ro("dtype", [](const Tensor& x) { return to_string(x.dtype()); })
      .def_prop_ro("shape", &Tensor::shape)
      .def("bytes", bytes_of, nb::arg("copy"));
  // PyTorch's own take several times as long.
  module.def("same_bytes", [](Address a, Address b, std::size_t count) {
    return count == 0 || std::memcmp(at<void>(a), at<void>(b), count) == 0;
  });
  module.def("convert", convert);
  module.def("rounds_to", rounds_to);
}

}  // namespace goldshard::python
