// Register-tiled GEMM kernels for AVX2 and AVX-512, in the manner of Goto and van de Geijn (2008).
//
// Lines are packed into panels, widened to f64 and interleaved, so that the innermost loop reads
// memory in order and keeps a block of the product in registers. The code is written once, on the
// compiler's vector types, and inlined into one function for each instruction set.

#include <algorithm>
#include <array>
#include <cstring>
#include <type_traits>

#include "core/indexing.hpp"
#include "core/lanes.hpp"
#include "tensor/gemm.hpp"
#include "tensor/gemm_one_row.hpp"
#include "tensor/scratch.hpp"

namespace goldshard {
namespace {

#if defined(__x86_64__) && !defined(GOLDSHARD_EIGEN_GEMM_ONLY)

using Doubles4 [[gnu::vector_size(32), gnu::aligned(8)]] = double;
using Doubles8 [[gnu::vector_size(64), gnu::aligned(8)]] = double;

struct Avx2 {
  using Vector = Doubles4;
  static constexpr std::int64_t lanes = 4;
  static constexpr std::int64_t rows = 4;  // 4 × 3 vectors: 12 of the 16 registers.

  // In a function of its own, the innermost loop has all the registers.
  template <class Loop>
  [[gnu::target("avx2,fma"), gnu::flatten, gnu::noinline]] static void alone(const Loop& loop) {
    loop();
  }
};

struct Avx512 {
  using Vector = Doubles8;
  static constexpr std::int64_t lanes = 8;
  static constexpr std::int64_t rows = 8;  // 8 × 3 vectors: 24 of the 32 registers.

  template <class Loop>
  [[gnu::target("avx512f,avx2,fma"), gnu::flatten, gnu::noinline]] static void alone(
      const Loop& loop) {
    loop();
  }
};

constexpr std::int64_t vectors_across = 3;

// How many columns are packed at a time. They and the packed rows share the second-level cache.
constexpr std::int64_t columns_at_once = 96;

// Picks from the eight values of `a` and `b`. g++ 11 has no __builtin_shufflevector.
template <int... index>
[[gnu::always_inline]] inline Lanes shuffle(const Lanes& a, const Lanes& b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, index...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){index...});
#endif
}

// Packs four steps of four lines, and returns each line's sum of squares. The source's arrays are
// `stride` apart, and are either the lines or the steps.
template <std::int64_t width, bool by_line, class T>
[[gnu::always_inline]] inline Doubles4 pack_4_by_4(const T* from, std::int64_t stride, double* to) {
  const auto array = [&](int i) {
    const T* four = from + i * stride;
    return Lanes{four[0], four[1], four[2], four[3]};
  };
  std::array steps{array(0), array(1), array(2), array(3)};
  if constexpr (by_line) {
    const Lanes even01 = shuffle<0, 4, 2, 6>(steps[0], steps[1]);
    const Lanes odd01 = shuffle<1, 5, 3, 7>(steps[0], steps[1]);
    const Lanes even23 = shuffle<0, 4, 2, 6>(steps[2], steps[3]);
    const Lanes odd23 = shuffle<1, 5, 3, 7>(steps[2], steps[3]);
    steps = {shuffle<0, 1, 4, 5>(even01, even23), shuffle<0, 1, 4, 5>(odd01, odd23),
             shuffle<2, 3, 6, 7>(even01, even23), shuffle<2, 3, 6, 7>(odd01, odd23)};
  }
  for (int k = 0; k < 4; ++k) *reinterpret_cast<Doubles4*>(to + k * width) = steps[k];
  return steps[0] * steps[0] + steps[1] * steps[1] + steps[2] * steps[2] + steps[3] * steps[3];
}

// Packs `lines` as [panel, depth, width], filling the last panel with zeros. If they are f32, it
// adds each one's sum of squares to `squares`.
template <std::int64_t width, class T>
[[gnu::always_inline]] inline void pack(const Lines<T> lines, std::int64_t depth, double* panels,
                                        double* squares) {
  constexpr bool is_f32 = std::is_same_v<T, float>;
  const auto target = [&](std::uint64_t i, std::int64_t k) {
    return panels + (i / width * depth + k) * width + i % width;
  };
  const auto add_squares = [&](std::int64_t i, const Doubles4& more) {
    if constexpr (is_f32) *reinterpret_cast<Doubles4*>(squares + i) += more;
  };
  const std::int64_t done_lines =
      lines.line_stride == 1 || lines.step == 1 ? lines.count / 4 * 4 : 0;
  const std::int64_t done_depth = depth / 4 * 4;
  if (lines.line_stride == 1) {
    for (std::int64_t k = 0; k < done_depth; k += 4) {
      const T* from = lines.data + k * lines.step;
      for (std::int64_t i = 0; i < done_lines; i += 4) {
        __builtin_prefetch(from + (8 + i / 4 % 4) * lines.step + i / 16 * 16);
        add_squares(i, pack_4_by_4<width, false>(from + i, lines.step, target(i, k)));
      }
    }
  } else {
    for (std::int64_t i = 0; i < done_lines; i += 4) {
      const T* from = lines.data + i * lines.line_stride;
      double* to = target(i, 0);
      Doubles4 total{};
      for (std::int64_t k = 0; k < done_depth; k += 4) {
        __builtin_prefetch(from + (8 + k / 4 % 4) * lines.line_stride + k / 16 * 16);
        total += pack_4_by_4<width, true>(from + k, lines.line_stride, to + k * width);
      }
      add_squares(i, total);
    }
  }

  for (std::int64_t i = lines.count / 4 * 4; i < ceil_div(lines.count, width) * width; i += 4) {
    for (std::int64_t k = 0; k < depth; ++k)
      *reinterpret_cast<Doubles4*>(target(i, k)) = Doubles4{};
  }
  for (std::int64_t i = done_depth == depth ? done_lines : 0; i < lines.count; ++i) {
    double* to = target(i, 0);
    double total = 0;
    for (std::int64_t k = i < done_lines ? done_depth : 0; k < depth; ++k) {
      to[k * width] = lines.data[i * lines.line_stride + k * lines.step];
      total += to[k * width] * to[k * width];
    }
    if constexpr (is_f32) squares[i] += total;
  }
}

struct Block {
  double* product;
  std::int64_t stride;
  std::int64_t rows;
  std::int64_t columns;
  bool overwrite;
};

// The innermost loop: one panel of rows times `across` vectors of packed columns. They start at
// `b`. The second of two is at `last`, which may be in the next panel.
template <class Isa, std::int64_t across>
[[gnu::always_inline]] inline void multiply_panels(const double* a, const double* b,
                                                   const double* last, std::int64_t depth,
                                                   const Block& block) {
  using Vector = typename Isa::Vector;
  constexpr std::int64_t width = across * Isa::lanes;
  Vector totals[Isa::rows][across] = {};  // NOLINT(modernize-avoid-c-arrays)
  for (std::int64_t i = 0; i < Isa::rows; ++i) {
    for (std::int64_t j = 0; j < width; j += 8)
      __builtin_prefetch(block.product + i * block.stride + j + 3);
  }
#pragma GCC unroll 4
  for (std::int64_t k = 0; k < depth; ++k) {
#pragma GCC unroll 8
    for (std::int64_t i = 0; i < Isa::rows; ++i) {
#pragma GCC unroll 3
      for (std::int64_t v = 0; v < across; ++v) {
        const double* column = across == 2 && v == 1 ? last : b + v * Isa::lanes;
        totals[i][v] +=
            a[k * Isa::rows + i] * reinterpret_cast<const Vector*>(column)[k * vectors_across];
      }
    }
  }

  // A block at the edge goes through a buffer.
  const bool whole = block.rows == Isa::rows && block.columns == width;
  std::array<double, Isa::rows * width> edge;
#pragma GCC unroll 8
  for (std::int64_t i = 0; i < Isa::rows; ++i) {
    // Not `auto`, which would forget that the vectors may be unaligned.
    Vector* row =
        reinterpret_cast<Vector*>(whole ? block.product + i * block.stride : &edge[i * width]);
#pragma GCC unroll 3
    for (std::int64_t v = 0; v < across; ++v) {
      row[v] = whole && !block.overwrite ? row[v] + totals[i][v] : totals[i][v];
    }
  }
  for (std::int64_t i = 0; !whole && i < block.rows; ++i) {
    double* row = block.product + i * block.stride;
    for (std::int64_t j = 0; j < block.columns; ++j)
      row[j] = (block.overwrite ? 0 : row[j]) + edge[i * width + j];
  }
}

template <class Isa, class T>
[[gnu::always_inline]] inline void gemm(const ChunkOf<T>& chunk) {
  constexpr bool is_f32 = std::is_same_v<T, float>;
  if constexpr (is_f32) {
    if (chunk.a.count == 1 && (chunk.b.step == 1 || chunk.b.line_stride == 1))
      return one_row_gemm(chunk);
  }
  constexpr std::int64_t height = Isa::rows;
  constexpr std::int64_t width = vectors_across * Isa::lanes;
  const std::int64_t depth = chunk.depth;
  const std::int64_t padded_rows = ceil_div(chunk.a.count, height) * height;
  const Scratch<double> memory((padded_rows + columns_at_once) * depth);
  double* a = memory.data();
  double* b = a + padded_rows * depth;
  const auto at = [=](std::int64_t column) {
    return b + column / width * width * depth + column % width;
  };

  pack<height>(chunk.a, depth, a, chunk.a_squares);
  for (std::int64_t first = 0; first < chunk.b.count; first += columns_at_once) {
    Lines<T> columns = chunk.b;
    columns.data += first * columns.line_stride;
    columns.count = std::min(columns_at_once, chunk.b.count - first);
    pack<width>(columns, depth, b, is_f32 ? chunk.b_squares + first : nullptr);
    for (std::int64_t j = 0; j < columns.count;) {
      // Two vectors still keep the processor busy, but one does not. So four go as two and two.
      const std::int64_t left = ceil_div(columns.count - j, Isa::lanes);
      const bool is_narrow = left <= 2 || left == 4;
      const std::int64_t count = std::min(is_narrow ? 2 * Isa::lanes : width, columns.count - j);
      const auto down = [&](auto across, const double* last) {
        Isa::alone([&] {
          for (std::int64_t i = 0; i < chunk.a.count; i += height) {
            multiply_panels<Isa, across>(a + i * depth, at(j), last, depth,
                                         {.product = chunk.product + i * chunk.b.count + first + j,
                                          .stride = chunk.b.count,
                                          .rows = std::min(height, chunk.a.count - i),
                                          .columns = count,
                                          .overwrite = chunk.overwrite});
          }
        });
      };
      if (is_narrow) {
        down(std::integral_constant<std::int64_t, 2>(), at(j + Isa::lanes));
      } else {
        down(std::integral_constant<std::int64_t, vectors_across>(), nullptr);
      }
      j += count;
    }
  }
}

template <class T>
[[gnu::target("avx2,fma"), gnu::flatten]] void avx2_gemm(const ChunkOf<T>& chunk) {
  gemm<Avx2>(chunk);
}
template <class T>
[[gnu::target("avx512f,avx2,fma"), gnu::flatten]] void avx512_gemm(const ChunkOf<T>& chunk) {
  gemm<Avx512>(chunk);
}

#endif

std::vector<GemmKernel> usable_kernels() {
  std::vector<GemmKernel> kernels;
#if defined(__x86_64__) && !defined(GOLDSHARD_EIGEN_GEMM_ONLY)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f")) kernels.push_back({"avx512", avx512_gemm, avx512_gemm});
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    kernels.push_back({"avx2", avx2_gemm, avx2_gemm});
#endif
  kernels.push_back({"eigen", eigen_chunk, eigen_chunk});
  return kernels;
}

}  // namespace

const std::vector<GemmKernel>& gemm_kernels() {
  static const std::vector<GemmKernel> kernels = usable_kernels();
  return kernels;
}

}  // namespace goldshard
