#include <goldshard/autodiff/ops.hpp>
#include <goldshard/tensor/views.hpp>

#include "autodiff/broadcast.hpp"
#include "autodiff/record.hpp"
#include "core/indexing.hpp"
#include "core/text.hpp"
#include "tensor/set_up.hpp"

namespace goldshard {

Variable reshape(const Variable& x, const Shape& shape) {
  if (shape == x.shape()) return x;
  return record_view(OpKind::local, "reshape", reshape(x.value(), shape), {x},
                     [before = x.shape()](const Sum& dy) { return Gradients{dy.reshape(before)}; });
}

Variable transpose(const Variable& x, int axis_a, int axis_b) {
  return record_view(OpKind::local, "transpose", transpose(x.value(), axis_a, axis_b), {x},
                     [=](const Sum& dy) { return Gradients{dy.transpose(axis_a, axis_b)}; });
}

Variable unsqueeze(const Variable& x, int axis) {
  return reshape(x, unsqueeze(x.value(), axis).shape());
}

Variable broadcast_to(const Variable& x, const Shape& shape) {
  if (shape == x.shape()) return x;
  return record_view(OpKind::local, "broadcast_to", broadcast_to(x.value(), shape), {x},
                     [shape, before = x.shape()](Sum dy) {
                       for (const int axis : broadcast_axes(shape, before))
                         dy = dy.scatter_add(axis, Numbers(shape[axis], 0), 1);
                       return Gradients{dy.reshape(before)};
                     });
}

Variable slice(const Variable& x, int axis, Range range) {
  const Tensor part = slice(x.value(), axis, range);
  return indexed({.picks = fingerprint(text(axis, range))},
                 record_view(OpKind::slice, "slice", part, {x},
                             [=, size = x.value().size(axis)](const Sum& dy) {
                               return Gradients{dy.pad(axis, range.begin, size)};
                             }));
}

std::vector<Variable> split(const Variable& x, int axis, const std::vector<std::int64_t>& sizes) {
  std::vector<Variable> parts;
  std::int64_t begin = 0;
  for (const Tensor& part : split(x.value(), axis, sizes)) {
    parts.push_back(slice(x, axis, {begin, begin + part.size(axis)}));
    begin += part.size(axis);
  }
  return parts;
}

Variable take(const Variable& x, int axis, const Tensor& indices) {
  return indexed({.picks = fingerprint(indices)},
                 record_view(OpKind::take, "take", take(x.value(), axis, indices), {x},
                             [axis, indices, shape = x.shape()](const Sum& dy) {
                               const Sum flat = dy.reshape(with_size(shape, axis, indices.numel()));
                               const std::int64_t size = shape[checked_axis("take", shape, axis)];
                               return Gradients{
                                   flat.scatter_add(axis, indices.to_vector<std::int64_t>(), size)};
                             }));
}

Variable concatenate(const std::vector<Variable>& parts, int axis) {
  std::vector<Tensor> values;
  std::vector<std::int64_t> sizes;
  for (const Variable& part : parts) {
    values.push_back(part.value());
    sizes.push_back(part.value().size(axis));
  }
  return record_view(OpKind::local, "concatenate", concatenate(values, axis), parts,
                     [=](const Sum& dy) {
                       Gradients gradients;
                       for (int i = 0; i < std::ssize(sizes); ++i)
                         gradients.push_back(dy.slice(axis, range_of(sizes, i)));
                       return gradients;
                     });
}

Variable stack(const std::vector<Variable>& parts, int axis) {
  std::vector<Variable> rows = parts;
  for (Variable& row : rows) row = unsqueeze(row, axis);
  return concatenate(rows, axis);
}

}  // namespace goldshard
