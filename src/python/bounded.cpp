// The arithmetic that carries errors, for formulas that only Python knows.

#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "core/indexing.hpp"
#include "core/text.hpp"
#include "judge/bounds/general.hpp"
#include "judge/bounds/softmax.hpp"
#include "python/binding.hpp"

namespace goldshard::python {
namespace {

using bounds::Bounded;
using Name = const std::string&;
using In = const Bounded&;

void bind_class(nb::module_& module) {
  nb::class_<Bounded>(module, "Bounded")
      .def(nb::init<const Tensor&>(), computes)
      .def(nb::init_implicit<double>())
      .def("__init__",
           [](Bounded* self, const Bounded::Fields& fields) {
             for (const Tensor& field : fields) {
               if (field.dtype() != DType::f64 || field.shape() != fields[0].shape())
                 refuse("the fields must be f64, and of one shape");
             }
             new (self) Bounded(fields);
           })
      .def_prop_ro("shape", &Bounded::shape)
      .def_prop_ro("is_exact", &Bounded::is_exact)
      .def("fields", &Bounded::fields)
      .def(
          "reshape", [](In x, const Shape& shape) { return reshape(x, shape); }, computes)
      .def(
          "broadcast", [](In x, const Shape& shape) { return broadcast(x, shape); }, computes)
      .def(
          "__neg__", [](In x) { return -x; }, computes)
      .def(
          "__add__", [](In a, In b) { return a + b; }, computes)
      .def(
          "__sub__", [](In a, In b) { return a - b; }, computes)
      .def(
          "__mul__", [](In a, In b) { return a * b; }, computes)
      .def(
          "__truediv__", [](In a, In b) { return a / b; }, computes);
}

}  // namespace

void bind_bounded(nb::module_& module) {
  using namespace bounds;
  bind_class(module);
  module.attr("function_names") = function_names();
  module.def("function", function, computes)
      .def("power", power, computes)
      .def("inverse_root", inverse_root, computes)
      .def(
          "maximum", [](In a, In b) { return maximum(a, b); }, computes)
      .def("exceeds", exceeds, computes)
      .def("choose", choose, computes)
      .def("exactly", exactly, computes)
      .def("error_of", error_of, computes)
      .def(
          "with_errors", [](In a, In b) { return with_errors(a, b); }, computes)
      .def("copied", copied, computes)
      .def("as_tf32", as_tf32, computes)
      .def(
          "written", [](In x, Name dtype) { return written(x, parse_dtype(dtype)); }, computes)
      .def(
          "offset_by",
          [](In x, In constants, Name dtype) {
            return offset_by(x, constants, parse_dtype(dtype));
          },
          computes)
      .def("held_as", [](double x, Name dtype) { return held_as(x, parse_dtype(dtype)); })
      .def("product", product, computes)
      .def(
          "product_in_parts",
          [](In a, In b, Name dtype, double parts) {
            return product_in_parts(a, b, parse_dtype(dtype), parts);
          },
          computes)
      .def(
          "total",
          [](In x, int axis, Name dtype) {
            return sum(x, checked_axis("total", x.shape(), axis), parse_dtype(dtype));
          },
          computes)
      .def(
          "scatter_sum",
          [](In terms, const Tensor& targets, const Shape& shape, Name dtype) {
            return scatter_sum(terms, targets, shape, parse_dtype(dtype));
          },
          computes)
      .def(
          "softmax", [](In x) { return Softmax(x, DType::f32).shares(); }, computes);
}

}  // namespace goldshard::python
