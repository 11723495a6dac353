// Decoding affine codes, as a whole or as a product needs them.

#include "nn/dequantize.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include <goldshard/tensor/views.hpp>

#include "core/indexing.hpp"
#include "core/parallel_for.hpp"
#include "core/rounding.hpp"
#include "core/vectorized.hpp"
#include "tensor/blocks.hpp"
#include "tensor/convert.hpp"
#include "tensor/matmul_estimate.hpp"
#include "tensor/reader.hpp"
#include "tensor/sum_parts.hpp"
#include "tensor/term.hpp"

namespace goldshard {
namespace {

// a + b, with its last bit set if anything was lost, so that rounding it again rounds only once.
double add_to_odd(double a, double b) {
  double sum = a;
  const double lost = add_and_lose(sum, b);
  const std::uint64_t inexact = std::abs(lost) > 0 ? 1 : 0;
  const std::uint64_t too_far = lost * sum < 0 ? 1 : 0;
  return std::bit_cast<double>((bits_of(sum) - too_far) | inexact);
}

// Writes `value(code, scale, bias)` for `count` groups of `size` codes.
template <int bits, class T, class Value>
void decode_groups(const std::byte* bytes, const float* scales, const float* biases,
                   std::int64_t count, std::int64_t size, T* out, Value value) {
  vectorized([=] {
    const std::byte* from = bytes;
    T* to = out;
    for (std::int64_t g = 0; g < count; ++g) {
      const float scale = scales[g];
      const float bias = biases[g] + 0.0F;  // A sum of zeros is +0.
      for (std::int64_t done = 0; done < size; done += 32) {
#pragma GCC unroll 4
        for (int part = 0; part < 4; ++part, to += 8, from += bits) {
          // Eight codes fill `bits` bytes, and any four of them fit a word.
          constexpr int in_word = bits <= 4 ? 8 : 4;
          std::conditional_t<bits <= 4, std::uint32_t, std::uint64_t> all = 0;
          for (int i = 0; i < bits; ++i) all |= static_cast<decltype(all)>(from[i]) << 8 * i;
          const auto low = static_cast<std::int32_t>(all);
          const auto high = static_cast<std::int32_t>(all >> (8 - in_word) * bits);
#pragma GCC unroll 1
          for (int i = 0; i < 8; ++i) {
            const int code = (i < in_word ? low : high) >> i % in_word * bits & ((1 << bits) - 1);
            to[i] = value(static_cast<float>(code), scale, bias);
          }
        }
      }
    }
  });
}

template <class Visit>
void visit_bits(int bits, Visit visit) {
  [&]<int... each>(std::integer_sequence<int, each...>) {
    ((bits == each ? visit(std::integral_constant<int, each>()) : void()), ...);
  }
  (std::integer_sequence<int, 2, 3, 4, 5, 6, 8>());
}

// A quantized tensor as rows [rows, In].
class RowDecoder {
 public:
  explicit RowDecoder(const QuantizedTensor& w)
      : codes_(contiguous(w.codes())),
        scales_(w.scales()),
        biases_(w.biases()),
        format_(w.format()),
        dtype_(w.dtype()),
        groups_in_row_(w.scales().size(-1)) {}

  [[nodiscard]] Tensor operator()(Range rows) const {
    const std::int64_t size = format_.group_size;
    const auto out = allocate<std::byte>({rows.size(), groups_in_row_ * size}, dtype_);
    const std::int64_t first = rows.begin * groups_in_row_;
    parallel_for(rows.size() * groups_in_row_, chunk_size, [&](Range groups) {
      decode({first + groups.begin, first + groups.end},
             out.data + groups.begin * size * size_of(dtype_));
    });
    return out.tensor;
  }

 private:
  // Each code · scale + bias, rounded once, for at most a chunk of groups.
  void decode(Range groups, std::byte* out) const {
    const std::int64_t size = format_.group_size;
    const std::int64_t group_bytes = size * format_.bits / 8;
    const std::byte* bytes = data_of<std::byte>(codes_) + groups.begin * group_bytes;
    Chunk<float> scale_scratch;
    Chunk<float> bias_scratch;
    const float* scales = scales_.read(groups, scale_scratch);
    const float* biases = biases_.read(groups, bias_scratch);
    const auto through = [&]<class T>(T, auto value) {
      Chunk<T> scratch;
      const bool in_place = dtype_ == dtype_of<T>();
      const std::int64_t at_once = in_place ? groups.size() : chunk_size / size;
      for (std::int64_t g = 0; g < groups.size(); g += at_once) {
        const std::int64_t count = std::min(at_once, groups.size() - g);
        T* values = in_place ? reinterpret_cast<T*>(out) : scratch.data();
        visit_bits(format_.bits, [&](auto bits) {
          decode_groups<bits>(bytes + g * group_bytes, scales + g, biases + g, count, size, values,
                              value);
        });
        if (!in_place) store(values, out + g * size * size_of(dtype_), dtype_, count * size);
      }
    };
    bool is_enough = false;
    vectorized([&] { is_enough = is_enough_in_f32(scales, biases, groups.size()); });
    if (is_enough && has_fast_fma()) {
      through(float{},
              [](float code, float scale, float bias) { return std::fma(code, scale, bias); });
    } else {  // In f64 the product is exact.
      through(double{}, [](double code, double scale, double bias) {
        return add_to_odd(code * scale, bias);
      });
    }
  }

  // Whether an fma in f32 gives no NaN, and leaves the only rounding to the dtype. For 16 bits, the
  // sum must be less than 2^24 times the last places of the scale and of a bias other than 0.
  [[nodiscard]] bool is_enough_in_f32(const float* scales, const float* biases,
                                      std::int64_t count) const {
    const bool rounds_once = dtype_ == DType::f32;
    const auto room = static_cast<float>(1 << (24 - precision(dtype_)));
    const auto codes = static_cast<float>(1 << format_.bits);
    int misfits = 0;
    for (std::int64_t g = 0; g < count; ++g) {
      const float scale = std::abs(scales[g]);
      const float bias = std::abs(biases[g]);
      const float most = codes * scale + bias;
      const bool is_exact = (most < room * scale) & ((bias == 0) | (most < room * bias));
      misfits += (most < HUGE_VALF) & (rounds_once | is_exact) ? 0 : 1;
    }
    return misfits == 0;
  }

  Tensor codes_;
  Reader scales_;
  Reader biases_;
  Quantization format_;
  DType dtype_;
  std::int64_t groups_in_row_;
};

// One row [1, K] times a weight. Any few of its outputs are an ordinary product.
class QuantizedRowTerm final : public Term {
 public:
  QuantizedRowTerm(const Tensor& x, const QuantizedTensor& w, Range columns)
      : Term({.columns = w.scales().size(0),
              .cost = 8 * columns.size(),
              .is_f64 = false,
              .bytes = 0}),
        x_(cast(x, DType::f32)),
        rows_(w),
        columns_(columns) {}

  void prepare() const override { const CountedAs counted(2 * x_.numel() * traits().columns); }

  void estimate(const Tile& tile, Estimates& into) const override {
    const std::int64_t at_once = ceil_div(1 << 16, columns_.size());
    const Scratch<double> memory(2 * at_once);
    for (std::int64_t done = 0; done < tile.size(); done += at_once) {
      const std::int64_t first = tile.columns.begin + done;
      const std::int64_t count = std::min(at_once, tile.size() - done);
      const Tensor w = weight({first, first + count});
      double* values = memory.data();
      estimate_matmul({x_, 0, {0, 1}}, {w, 0, {0, count}}, columns_.size(), values, values + count);
      into.add(done, count, values, values + count);
    }
  }

  void add_exactly(std::span<const std::int64_t> indices,
                   std::span<Accumulator> totals) const override {
    const std::int64_t only = 0;
    for (std::size_t i = 0; i < indices.size(); ++i)
      matmul_term(x_, transpose(weight({indices[i], indices[i] + 1})))
          ->add_exactly({&only, 1}, totals.subspan(i, 1));
  }

 private:
  [[nodiscard]] Tensor weight(Range outputs) const {
    const Tensor all = cast(rows_(outputs), DType::f32);
    return all.size(1) == columns_.size() ? all : slice(all, 1, columns_);
  }

  Tensor x_;
  RowDecoder rows_;
  Range columns_;
};

}  // namespace

Tensor dequantize(const QuantizedTensor& w) {
  return reshape(RowDecoder(w)({0, numel(without_axis(w.shape(), -1))}), w.shape());
}

Sum quantized_product(const Tensor& x, const QuantizedTensor& w, Range columns) {
  if (x.numel() == 0 || x.numel() != columns.size())
    return Sum::matmul(x, transpose(slice(dequantize(w), 1, columns)));
  return SumParts::of(with_size(x.shape(), -1, w.scales().size(0)),
                      std::make_shared<QuantizedRowTerm>(reshape(x, {1, x.numel()}), w, columns));
}

}  // namespace goldshard
