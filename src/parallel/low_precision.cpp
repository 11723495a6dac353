// A maximum is exact in any order. So ranks that share a block or a tensor's scale exchange their
// maxima, and then each quantizes its own elements as the dense run does.

#include "parallel/low_precision.hpp"

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include <goldshard/comm/collectives.hpp>
#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/indexing.hpp"
#include "core/parallel_for.hpp"
#include "core/rounding.hpp"
#include "core/text.hpp"
#include "nn/block_steps.hpp"
#include "nn/linear_inputs.hpp"
#include "tensor/map.hpp"
#include "tensor/strided.hpp"

namespace goldshard {
namespace {

// This rank's indices of an axis of `size`. The rest of `group` has the others.
struct AxisShare {
  std::int64_t size;
  std::vector<Range> ranges;
  Group group = {};
};

Tensor largest_over(const Group& group, const Tensor& mine, const std::string& tag) {
  return group.size() == 1 ? mine : all_reduce(mine, group, {.op = ReduceOp::max, .tag = tag});
}

// The maxima of all blocks along the global `axis`, as far as this rank sees them.
Tensor own_block_maxima(const Tensor& x, int axis, const AxisShare& along, std::int64_t length) {
  if (x.size(axis) == along.size && along.ranges.size() == 1) return block_maxima(x, length, axis);
  const auto gap = [&](std::int64_t size) { return zeros(with_size(x.shape(), axis, size)); };
  Tensor table = gap(ceil_div(along.size, length));
  std::int64_t done = 0;
  for (const Range range : along.ranges) {
    const Tensor piece = slice(x, axis, {done, done + range.size()});
    const Tensor maxima =
        block_maxima(concatenate({gap(range.begin % length), piece}, axis), length, axis);
    const std::int64_t first = range.begin / length;
    const std::int64_t rest = table.size(axis) - first - maxima.size(axis);
    table = maximum(table, concatenate({gap(first), maxima, gap(rest)}, axis));
    done += range.size();
  }
  return table;
}

// Sums of products of few digits are often ties. An estimate decides those only if it is known to
// be exact, and it looks for that only in 16-bit operands.
Tensor as_bf16_if_exact(const Tensor& x) {
  const Tensor loses =
      map<float>(x, DType::boolean, [](float value) { return bits_of(value) << 16 != 0; });
  return any(loses) ? x : cast(x, DType::bf16);
}

// What `given` [S, across, along] decodes to. Each of its S matrices has a tensor's scale of its
// own.
Tensor decoded_share(const Tensor& given, const AxisShare& across, const AxisShare& along,
                     BlockFormat format, ScaleRule rule, const std::string& tag) {
  // The work is done in the order in which the elements lie in memory.
  const int axis = is_transposed(given) ? 1 : 2;
  const auto turned = [=](const Tensor& x) { return transpose(x, axis, 2); };
  const Tensor wide = cast(turned(given), DType::f32);
  const bool is_mx = format == BlockFormat::mxfp8 || format == BlockFormat::mxfp4;
  BlockOptions options{rule};
  if (!is_mx) {
    const std::int64_t size = wide.size(1) * wide.size(2);
    const Tensor rows = block_maxima(reshape(wide, {wide.size(0), size}), elementwise_grain);
    const Tensor mine = reshape(maximum(max(rows, 1), 0), {wide.size(0), 1, 1});
    options.amax = largest_over(across.group, largest_over(along.group, mine, tag), tag);
  }
  const std::int64_t length = block_length(format);
  if (length == 1) return turned(training_values(block_quantize(wide, format, options), options));
  const Tensor maxima =
      turned(largest_over(along.group, turned(own_block_maxima(wide, axis, along, length)), tag));
  const auto spread = [&](const Tensor& of_blocks) {
    const Tensor all = per_element(of_blocks, length, along.size, axis);
    return slice(all, Slice(all.shape()).with(axis, along.ranges));
  };
  const BlockQuantized result = quantize_blocks(wide, format, options, maxima, spread);
  return turned(is_mx ? as_bf16_if_exact(result.values) : training_values(result, options));
}

}  // namespace

std::string to_string(LinearFormat format) {
  constexpr std::array names{"fp8", "mxfp8", "mxfp4", "nvfp4"};
  return names.at(static_cast<std::size_t>(format));
}

BlockFormat block_format(LinearFormat format, LinearOperand operand) {
  using enum BlockFormat;
  const BlockFormat fp8 = operand == LinearOperand::gradient ? fp8_e5m2 : fp8_e4m3;
  return std::array{fp8, mxfp8, mxfp4, nvfp4}.at(static_cast<std::size_t>(format));
}

LinearTerms terms_of(const Linear& local, const Variable& x, const Group& group, int split_axis,
                     const std::optional<LowPrecision>& precision) {
  LinearTerms terms = terms_of(local, x);
  if (!precision) return terms;
  const std::string& name = local.weight().name();
  if (x.value().ndim() != 3 || x.dtype() == DType::f64) {
    refuse("\"", name, "\" in ", to_string(precision->format),
           " needs f32, f16 or bf16 [B, T, features], not ", describe(x.value()));
  }
  AxisShare positions{x.shape()[1], {{0, x.shape()[1]}}};
  if (const std::optional<ContextSplit>& context = precision->context) {
    positions = {context->length(), context->positions(), context->group()};
    const Shape own = Slice({positions.size}).with(0, positions.ranges).local_shape();
    if (own[0] != x.shape()[1]) {
      refuse("\"", name, "\": this rank holds ", own[0], " of ", positions.size,
             " positions, but was given ", describe(x.value()));
    }
  }
  const auto features = [&, &part = local.weight().slice()](int axis) {
    return AxisShare{part.global_shape()[axis], part.ranges(axis),
                     axis == split_axis ? group : Group()};
  };
  terms.quantize = [positions, in = features(local.in_axis()), out = features(local.out_axis()),
                    format = precision->format, rule = precision->rule,
                    layer = name.substr(0, name.rfind(".weight"))](
                       const Tensor& whole, LinearOperand operand, int summed) {
    const bool is_weight = operand == LinearOperand::weight;
    const Tensor matrices = is_weight ? unsqueeze(whole, 0) : whole;
    const AxisShare& rows = is_weight ? out : positions;
    const AxisShare& columns = operand == LinearOperand::gradient ? out : in;
    constexpr std::array suffixes{".input", ".weight", ".output.grad"};
    const std::string tag =
        text("maxima of ", layer, suffixes.at(static_cast<std::size_t>(operand)));
    const BlockFormat codes = block_format(format, operand);
    return reshape(summed == -1 ? decoded_share(matrices, rows, columns, codes, rule, tag)
                                : transpose(decoded_share(transpose(matrices), columns, rows, codes,
                                                          rule, tag)),
                   whole.shape());
  };
  return terms;
}

}  // namespace goldshard
