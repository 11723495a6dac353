#include <goldshard/mesh/global_array.hpp>

#include <goldshard/tensor/elementwise.hpp>

#include "core/text.hpp"

namespace goldshard {
namespace {

std::string describe(const GlobalArray& x) {
  return text(x.dtype(), x.shape(), " as ", to_string(x.spec()), " on ", to_string(x.mesh()));
}

}  // namespace

GlobalArray::GlobalArray(Shape shape, Mesh mesh, PartitionSpec spec,
                         const std::vector<Tensor>& values)
    : shape_(std::move(shape)), mesh_(std::move(mesh)), spec_(std::move(spec)) {
  const std::vector<int> devices = mesh_.local_devices();
  if (values.size() != devices.size()) {
    refuse("GlobalArray: got ", values.size(), " tensors for ", devices.size(), " local devices");
  }
  for (std::size_t i = 0; i < devices.size(); ++i) {
    const Slice part = device_slice(shape_, mesh_, spec_, devices[i]);
    if (values[i].shape() != part.local_shape() || values[i].dtype() != values[0].dtype()) {
      refuse("GlobalArray: device ", devices[i], " holds ", to_string(part), ", so it needs ",
             values[0].dtype(), part.local_shape(), ", not ", describe(values[i]));
    }
    shards_.push_back({values[i], part});
  }
  spec_.resize(shape_.size());
}

GlobalArray GlobalArray::combine(char op, Operand a, Operand b) {
  const auto apply = [op](TensorOrNumber x, TensorOrNumber y) {
    return op == '+' ? x + y : op == '-' ? x - y : op == '*' ? x * y : x / y;
  };
  if (a.array != nullptr && b.array != nullptr) return elementwise(*a.array, *b.array, apply);
  if (a.array != nullptr) {
    return elementwise(*a.array, [&](const Tensor& x) { return apply(x, b.number); });
  }
  return elementwise(*b.array, [&](const Tensor& y) { return apply(a.number, y); });
}

GlobalArray elementwise(const GlobalArray& x, const std::function<Tensor(const Tensor&)>& fn) {
  return elementwise(x, x, [&](const Tensor& value, const Tensor&) { return fn(value); });
}

GlobalArray elementwise(const GlobalArray& a, const GlobalArray& b,
                        const std::function<Tensor(const Tensor&, const Tensor&)>& fn) {
  if (a.shape() != b.shape() || a.spec() != b.spec() || a.mesh() != b.mesh()) {
    refuse("elementwise: ", describe(a), " and ", describe(b),
           " need the same shape, mesh and spec; reshard changes a spec");
  }
  std::vector<Tensor> values;
  for (std::size_t i = 0; i < a.shards().size(); ++i) {
    values.push_back(fn(a.shards()[i].value, b.shards()[i].value));
  }
  return {a.shape(), a.mesh(), a.spec(), values};
}

}  // namespace goldshard
