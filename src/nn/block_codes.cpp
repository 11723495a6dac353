// How codes and scales lie in memory.

#include <array>
#include <bit>
#include <cmath>

#include <goldshard/nn/block_formats.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/indexing.hpp"
#include "core/text.hpp"
#include "nn/block_steps.hpp"
#include "tensor/map.hpp"

namespace goldshard {
namespace {

struct ScaleTiles {
  ScaleTiles(const Shape& shape, DType dtype) {
    if (shape.empty() || size_of(dtype) != 1)
      refuse("swizzling needs scales [..., blocks] of one byte each, not ", dtype, shape);
    rows = numel(without_axis(shape, -1));
    columns = shape.back();
    down = ceil_div(rows, 128);
    across = ceil_div(columns, 4);
  }

  std::int64_t rows;
  std::int64_t columns;
  std::int64_t down;
  std::int64_t across;
};

}  // namespace

Tensor decode_codes(const Tensor& codes) {
  if (is_float(codes.dtype())) return cast(codes, DType::f32);
  if (codes.dtype() == DType::f8e8m0) {
    return map<std::int64_t>(codes, DType::f32, [](std::int64_t byte) {
      return byte == 0xff ? NAN
             : byte == 0  ? 0x1p-127F
                          : std::bit_cast<float>(static_cast<std::uint32_t>(byte) << 23);
    });
  }
  if (codes.dtype() != DType::f4e2m1x2 || codes.ndim() == 0)
    refuse("decode_codes: needs floats, f8e8m0 or f4e2m1x2 [..., pairs], not ", describe(codes));
  const auto nibble = [&](int shift) {
    return map<std::int64_t>(codes, DType::f32, [=](std::int64_t byte) {
      static constexpr std::array sizes{0.0F, 0.5F, 1.0F, 1.5F, 2.0F, 3.0F, 4.0F, 6.0F};
      const float size = sizes[(byte >> shift) & 7];
      return ((byte >> shift) & 8) != 0 ? -size : size;
    });
  };
  return reshape(stack({nibble(0), nibble(4)}, codes.ndim()),
                 with_size(codes.shape(), -1, 2 * codes.size(-1)));
}

Tensor with_pairs_swapped(const Tensor& x) {
  const Tensor pairs = reshape(x, {x.numel() / 2, 2});
  return reshape(concatenate({slice(pairs, 1, {1, 2}), slice(pairs, 1, {0, 1})}, 1), x.shape());
}

// Within a tile, (r, c) lies at 16 · (r mod 32) + 4 · ⌊r / 32⌋ + c.
Tensor swizzle_scales(const Tensor& scales) {
  const ScaleTiles tiles(scales.shape(), scales.dtype());
  Tensor bytes = reshape(viewed_as(scales, DType::u8), {tiles.rows, tiles.columns});
  bytes = concatenate({bytes, zeros({tiles.rows, 4 * tiles.across - tiles.columns}, DType::u8)}, 1);
  bytes = concatenate({bytes, zeros({128 * tiles.down - tiles.rows, bytes.size(1)}, DType::u8)}, 0);
  bytes = transpose(reshape(bytes, {tiles.down, 4, 32, tiles.across, 4}), 1, 3);
  return viewed_as(reshape(bytes, {bytes.numel()}), scales.dtype());
}

Tensor unswizzle_scales(const Tensor& swizzled, const Shape& shape) {
  const ScaleTiles tiles(shape, swizzled.dtype());
  if (const std::int64_t count = numel({tiles.down, tiles.across, 512}); swizzled.numel() != count)
    refuse("scales ", shape, " take ", count, " bytes when swizzled, not ", describe(swizzled));
  const Tensor transposed =
      transpose(reshape(swizzled, {tiles.down, tiles.across, 32, 4, 4}), 1, 3);
  const Tensor padded = reshape(transposed, {128 * tiles.down, 4 * tiles.across});
  return reshape(slice(slice(padded, 0, {0, tiles.rows}), 1, {0, tiles.columns}), shape);
}

}  // namespace goldshard
