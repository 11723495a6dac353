#include "tensor/reader.hpp"

#include <bit>
#include <cstring>

#include "core/vectorized.hpp"
#include "tensor/strided.hpp"

namespace goldshard {
namespace {

// May stand for any stored type of its size.
template <class Word>
struct [[gnu::may_alias]] Bytes {
  std::array<std::byte, sizeof(Word)> bytes;

  // As words, the copies are made many at a time.
  void repeat(Bytes* out, std::int64_t count) const {
    const auto word = std::bit_cast<Word>(bytes);
    for_each_index({0, count}, [=](std::int64_t i) { std::memcpy(out + i, &word, sizeof(Word)); });
  }
};

}  // namespace

Reader::Reader(Tensor x)
    : x_(std::move(x)),
      dtype_(x_.dtype()),
      element_size_(size_of(dtype_)),
      data_(data_of<std::byte>(x_)) {
  const Strided& view = Strided::of(x_);
  if (view.is_contiguous()) return;
  for (std::size_t axis = view.shape.size(); axis-- > 0;) {
    if (view.shape[axis] == 1) continue;
    if (!axes_.empty() && view.strides[axis] == axes_.back().stride * axes_.back().size) {
      axes_.back().size *= view.shape[axis];
    } else {
      axes_.push_back({view.shape[axis], view.strides[axis]});
    }
  }
  if (axes_.size() == 1) axes_.push_back({1, 0});
}

template <class Element>
void Reader::copy_elements(Range range, Element* out) const {
  const Axis row = axes_[0];
  const Axis rows = axes_[1];
  for (std::int64_t index = range.begin; index < range.end;) {
    std::int64_t column = index % row.size;
    std::int64_t rest = index / row.size;
    std::int64_t row_index = rest % rows.size;
    const auto* start = reinterpret_cast<const Element*>(data_);
    for (std::size_t axis = 1; axis < axes_.size(); ++axis) {
      start += rest % axes_[axis].size * axes_[axis].stride;
      rest /= axes_[axis].size;
    }
    // Division is slow, so find the position once for all the rows of the two innermost axes.
    for (; row_index < rows.size && index < range.end; ++row_index, start += rows.stride) {
      const std::int64_t count = std::min(row.size - column, range.end - index);
      if (row.stride == 1) {
        std::memcpy(out, start + column, count * sizeof(Element));
      } else if (row.stride == 0) {
        start->repeat(out, count);
      } else {
        for (std::int64_t i = 0; i < count; ++i) out[i] = start[(column + i) * row.stride];
      }
      out += count;
      index += count;
      column = 0;
    }
  }
}

void Reader::copy(Range range, void* out) const {
  if (range.size() == 0) return;
  if (axes_.empty()) {
    std::memcpy(out, data_ + range.begin * element_size_, range.size() * element_size_);
    return;
  }
  switch (element_size_) {
    case 1:
      return copy_elements(range, static_cast<Bytes<std::uint8_t>*>(out));
    case 2:
      return copy_elements(range, static_cast<Bytes<std::uint16_t>*>(out));
    case 4:
      return copy_elements(range, static_cast<Bytes<std::uint32_t>*>(out));
    default:
      return copy_elements(range, static_cast<Bytes<std::uint64_t>*>(out));
  }
}

const void* Reader::raw(Range range, void* scratch) const {
  if (axes_.empty()) return data_ + range.begin * element_size_;
  copy(range, scratch);
  return scratch;
}

}  // namespace goldshard
