#include <goldshard/tensor/views.hpp>

#include <algorithm>
#include <numeric>

#include "core/indexing.hpp"
#include "core/parallel_for.hpp"
#include "core/text.hpp"
#include "tensor/reader.hpp"
#include "tensor/strided.hpp"

namespace goldshard {

Tensor reshape(const Tensor& x, Shape shape) {
  if (const auto unknown = std::find(shape.begin(), shape.end(), -1); unknown != shape.end()) {
    *unknown = 1;
    const std::int64_t known = numel(shape);
    *unknown = known != 0 && x.numel() % known == 0 ? x.numel() / known : -1;
    if (*unknown < 0) refuse("reshape: cannot infer ", shape, " from ", describe(x));
  }
  if (shape == x.shape()) return x;
  if (numel(shape) != x.numel()) refuse("reshape: ", describe(x), " cannot become ", shape);
  return Tensor::from_buffer(std::move(shape), x.dtype(), x.buffer());
}

Tensor transpose(const Tensor& x, int axis_a, int axis_b) {
  axis_a = checked_axis("transpose", x.shape(), axis_a);
  axis_b = checked_axis("transpose", x.shape(), axis_b);
  Strided view = Strided::of(x);
  std::swap(view.shape[axis_a], view.shape[axis_b]);
  std::swap(view.strides[axis_a], view.strides[axis_b]);
  return std::move(view).into_tensor();
}

Tensor broadcast_to(const Tensor& x, const Shape& shape) {
  if (shape == x.shape()) return x;
  (void)numel(shape);  // Refuses impossible shapes.
  if (broadcast_shapes("broadcast_to", x.shape(), shape) != shape) {
    refuse("broadcast_to: ", describe(x), " cannot become ", shape);
  }
  const Strided& from = Strided::of(x);
  Shape strides(shape.size(), 0);
  for (std::size_t axis = 0; axis < from.shape.size(); ++axis) {
    if (from.shape[axis] != 1)
      strides[shape.size() - from.shape.size() + axis] = from.strides[axis];
  }
  return Strided{from.data, from.dtype, shape, std::move(strides)}.into_tensor();
}

Tensor unsqueeze(const Tensor& x, int axis) {
  if (axis < -x.ndim() - 1 || axis > x.ndim()) {
    refuse("unsqueeze: cannot add axis ", axis, " to ", describe(x));
  }
  if (axis < 0) axis += x.ndim() + 1;
  Strided view = Strided::of(x);
  view.shape.insert(view.shape.begin() + axis, 1);
  view.strides.insert(view.strides.begin() + axis, 0);
  return std::move(view).into_tensor();
}

Tensor slice(const Tensor& x, int axis, Range range) {
  axis = checked_axis("slice", x.shape(), axis);
  if (range.begin < 0 || range.end < range.begin || range.end > x.size(axis)) {
    refuse("slice: range ", range, " does not fit axis ", axis, " of ", describe(x));
  }
  Strided view = Strided::of(x);
  view.shape[axis] = range.size();
  if (numel(view.shape) > 0) {
    view.data = {view.data,
                 view.data.get() + range.begin * view.strides[axis] * size_of(x.dtype())};
  }
  return std::move(view).into_tensor();
}

Tensor slice(const Tensor& global, const Slice& part) {
  if (global.shape() != part.global_shape()) {
    refuse("slice: ", describe(global), " is not the global tensor of ", to_string(part));
  }
  Tensor local = global;
  for (int axis = 0; axis < global.ndim(); ++axis) {
    std::vector<Tensor> pieces;
    for (const Range range : part.ranges(axis)) pieces.push_back(slice(local, axis, range));
    local = concatenate(pieces, axis);
  }
  return local;
}

std::vector<Tensor> split(const Tensor& x, int axis, const std::vector<std::int64_t>& sizes) {
  if (std::accumulate(sizes.begin(), sizes.end(), std::int64_t{0}) != x.size(axis)) {
    refuse("split: sizes ", sizes, " do not add up to axis ", axis, " of ", describe(x));
  }
  std::vector<Tensor> pieces;
  std::int64_t begin = 0;
  for (const std::int64_t size : sizes) {
    pieces.push_back(slice(x, axis, {begin, begin + size}));
    begin += size;
  }
  return pieces;
}

Tensor take(const Tensor& x, int axis, const Tensor& indices) {
  axis = checked_axis("take", x.shape(), axis);
  if (!is_integer(indices.dtype()))
    refuse("take: indices must be integers, not ", describe(indices));
  const AroundAxis parts = around_axis(x.shape(), axis);
  const auto wanted = indices.to_vector<std::int64_t>();
  for (std::int64_t i = 0; i < std::ssize(wanted); ++i) {
    if (wanted[i] < 0 || wanted[i] >= parts.size) {
      refuse("take: index ", wanted[i], " at position ", coordinates(indices.shape(), i),
             " is outside ", Range{0, parts.size});
    }
  }

  Shape shape = without_axis(x.shape(), axis);
  shape.insert(shape.begin() + axis, indices.shape().begin(), indices.shape().end());
  const auto out = allocate<std::byte>(std::move(shape), x.dtype());
  const Reader reader(x);
  std::byte* next = out.data;
  for (std::int64_t outer = 0; outer < parts.outer; ++outer) {
    for (const std::int64_t index : wanted) {
      const std::int64_t begin = (outer * parts.size + index) * parts.inner;
      reader.copy({begin, begin + parts.inner}, next);
      next += parts.inner * size_of(x.dtype());
    }
  }
  return out.tensor;
}

Tensor concatenate(const std::vector<Tensor>& parts, int axis) {
  if (parts.empty()) refuse("concatenate: there are no tensors to join");
  const Tensor& first = parts.front();
  axis = checked_axis("concatenate", first.shape(), axis);
  if (parts.size() == 1) return first;
  Shape shape = with_size(first.shape(), axis, 0);
  for (const Tensor& part : parts) {
    if (part.dtype() != first.dtype() || part.ndim() != first.ndim() ||
        with_size(part.shape(), axis, shape[axis]) != shape) {
      refuse("concatenate: cannot join ", describe(first), " and ", describe(part), " along axis ",
             axis);
    }
    shape[axis] += part.size(axis);
  }

  const auto out = allocate<std::byte>(shape, first.dtype());
  const AroundAxis whole = around_axis(shape, axis);
  const std::int64_t element_size = size_of(first.dtype());
  std::int64_t offset = 0;
  for (const Tensor& part : parts) {
    const Reader reader(part);
    const std::int64_t run = part.size(axis) * whole.inner;
    parallel_for(part.numel(), 8 * elementwise_grain, [&](Range range) {
      for (std::int64_t begin = range.begin; begin < range.end;) {
        const std::int64_t outer = begin / run;
        const std::int64_t end = std::min((outer + 1) * run, range.end);
        const std::int64_t target = outer * whole.size * whole.inner + offset + begin % run;
        reader.copy({begin, end}, out.data + target * element_size);
        begin = end;
      }
    });
    offset += run;
  }
  return out.tensor;
}

Tensor stack(const std::vector<Tensor>& parts, int axis) {
  std::vector<Tensor> layers;
  layers.reserve(parts.size());
  for (const Tensor& part : parts) layers.push_back(unsqueeze(part, axis));
  return concatenate(layers, axis);
}

namespace {

Tensor paste(const std::vector<Shard>& shards) {
  const Shape& shape = shards.front().slice.global_shape();
  const DType dtype = shards.front().value.dtype();
  const auto out = allocate<std::byte>(shape, dtype);
  std::vector<Range> filled{{numel(shape), numel(shape)}};
  for (const Shard& shard : shards) {
    const Reader reader(shard.value);
    for_each_run(shard.slice, [&](const Run& run) {
      reader.copy({run.local, run.local + run.size}, out.data + run.global * size_of(dtype));
      filled.push_back({run.global, run.global + run.size});
    });
  }
  std::sort(filled.begin(), filled.end(), [](Range a, Range b) { return a.begin < b.begin; });
  std::int64_t reached = 0;
  for (const Range range : filled) {
    if (range.begin > reached) {
      refuse("assemble: no shard holds element ", coordinates(shape, reached), " of ", shape);
    }
    reached = std::max(reached, range.end);
  }
  return out.tensor;
}

void require_agreement(const Shard& shard, const Tensor& whole) {
  const Buffer own = shard.value.buffer();
  const Buffer kept = slice(whole, shard.slice).buffer();
  const std::byte* first = own.data.get();
  const std::int64_t byte = std::mismatch(first, first + own.size, kept.data.get()).first - first;
  if (byte == own.size) return;
  refuse("assemble: two shards of ", describe(whole), " differ at element ",
         shard.slice.global_coordinates(byte / size_of(whole.dtype())));
}

}  // namespace

Tensor assemble(const std::vector<Shard>& shards) {
  if (shards.empty()) refuse("assemble: there are no shards");
  const Shape& shape = shards.front().slice.global_shape();
  const DType dtype = shards.front().value.dtype();
  for (const Shard& shard : shards) {
    if (shard.value.dtype() != dtype || shard.slice.global_shape() != shape ||
        shard.value.shape() != shard.slice.local_shape()) {
      refuse("assemble: ", describe(shard.value), " at ", to_string(shard.slice),
             " is no shard of ", dtype, shape);
    }
  }
  Tensor whole = shards.front().slice.is_whole() ? shards.front().value : paste(shards);
  std::int64_t held = 0;
  for (const Shard& shard : shards) held += shard.value.numel();
  for (std::size_t i = 0; held > whole.numel() && i < shards.size(); ++i)
    require_agreement(shards[i], whole);
  return whole;
}

}  // namespace goldshard
