#include "judge/ops/scaled_operand.hpp"

#include <algorithm>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/indexing.hpp"
#include "core/rounding.hpp"
#include "core/text.hpp"
#include "nn/block_steps.hpp"

namespace goldshard {
namespace {

Tensor typed_codes(const OpCall& call, const std::string& name) {
  const Tensor& x = call[name];
  if (is_fp8(x.dtype()) || x.dtype() == DType::f4e2m1x2) return x;
  if (x.dtype() == DType::u8 && call.settings.format)
    return viewed_as(x,
                     call.settings.format == BlockFormat::mxfp8 ? DType::f8e4m3 : DType::f4e2m1x2);
  // Bytes could also be e4m3, but no format of ours has such codes without such scales.
  if (x.dtype() == DType::u8 && size_of(call["scale_" + name].dtype()) == 1)
    return viewed_as(x, DType::f4e2m1x2);
  refuse("scaled_matmul: ", name, " is ", describe(x),
         ", but must be f8e4m3, f8e5m2, f4e2m1x2, or u8 with --format");
}

// MX and NVFP4: [rows, blocks], for b too.
void read_byte_scales(ScaledOperand& operand, const OpCall& call, const std::string& name) {
  Tensor bytes = call[name];
  if (bytes.dtype() == DType::u8)
    bytes = viewed_as(bytes,
                      call.settings.format == BlockFormat::nvfp4 ? DType::f8e4m3 : DType::f8e8m0);
  const bool is_mx = bytes.dtype() == DType::f8e8m0;
  if (!is_mx && bytes.dtype() != DType::f8e4m3)
    refuse("scaled_matmul: ", name, " is ", describe(bytes), ", but must be f8e8m0, f8e4m3 or u8");
  operand.block_columns = block_length(is_mx ? BlockFormat::mxfp8 : BlockFormat::nvfp4);
  const Shape shape{operand.codes.size(0), ceil_div(operand.codes.size(1), operand.block_columns)};
  if (!call.settings.swizzle && bytes.shape() != shape) {
    refuse("scaled_matmul: ", name, " is ", describe(call[name]), ", but blocks of ",
           operand.block_columns, " need ", shape,
           "; give --swizzle if it is swizzled, and --format if bytes are of another format");
  }
  operand.scale_bytes = bytes;
  operand.scales = decode_codes(call.settings.swizzle ? unswizzle_scales(bytes, shape) : bytes);
}

// Each axis has one scale, or one for each 128 indices; rows may also have one each.
void read_float_scales(ScaledOperand& operand, const OpCall& call, const std::string& name) {
  const Tensor& given = call[name];
  const bool is_b = name == "scale_b";
  const std::int64_t rows = operand.codes.size(0);
  const std::int64_t depth = operand.codes.size(1);
  const Tensor grid = given.ndim() < 2 ? reshape(given, {given.numel(), 1})
                      : is_b           ? transpose(given)
                                       : given;
  const auto length = [&](int axis, std::int64_t size) -> std::int64_t {
    if (grid.size(axis) == 1) return std::max<std::int64_t>(size, 1);
    return grid.size(axis) == ceil_div(size, 128) ? 128 : axis == 0 && grid.size(0) == size ? 1 : 0;
  };
  if (is_working_float(grid.dtype()) && grid.ndim() == 2 && length(0, rows) > 0 &&
      length(1, depth) > 0) {
    operand.scales = cast(grid, DType::f32);
    operand.block_rows = length(0, rows);
    operand.block_columns = length(1, depth);
    return;
  }
  const auto shown = [&](std::int64_t down, std::int64_t across) {
    return is_b ? Shape{across, down} : Shape{down, across};
  };
  refuse("scaled_matmul: ", name, " is ", describe(given), ", but must be floats: one, or ",
         shown(rows, 1), ", or for blocks ", shown(rows, ceil_div(depth, 128)), " or ",
         shown(ceil_div(rows, 128), ceil_div(depth, 128)));
}

ScaledOperand with_scales(ScaledOperand operand, const OpCall& call, const std::string& name) {
  if (size_of(call["scale_" + name].dtype()) == 1) {
    read_byte_scales(operand, call, "scale_" + name);
  } else {
    read_float_scales(operand, call, "scale_" + name);
  }
  if (const std::string whole = "tensor_scale_" + name; call.has(whole)) {
    if (call[whole].numel() != 1)
      refuse("scaled_matmul: ", whole, " must be one number, not ", describe(call[whole]));
    operand.tensor_scale = cast(reshape(call[whole], {}), DType::f32);
  }
  return operand;
}

}  // namespace

Tensor ScaledOperand::factors() const {
  const Tensor of_blocks = cast(scales, DType::f64) * cast(tensor_scale, DType::f64);
  return per_element(per_element(of_blocks, block_rows, codes.size(0), 0), block_columns,
                     codes.size(1));
}

Tensor ScaledOperand::decoded() const {
  return cast(codes, DType::f64) * factors();
}

ScaledOperands scaled_operands(const OpCall& call) {
  const Tensor a = typed_codes(call, "a");
  const Tensor b = typed_codes(call, "b");
  const Tensor left = decode_codes(a);
  // Kernels pair b's codes along K, and a plain file pairs them along its rows.
  const Tensor right =
      b.size(0) == left.size(1) ? transpose(decode_codes(b)) : decode_codes(transpose(b));
  if (right.size(1) != left.size(1))
    refuse("scaled_matmul: a ", describe(a), " and b ", describe(b), " differ in K");
  if (call.has("bias") && call["bias"].size(0) != right.size(0))
    refuse("scaled_matmul: bias is ", describe(call["bias"]), ", but b has ", right.size(0),
           " columns");
  ScaledOperands both{with_scales({a.dtype(), left}, call, "a"),
                      with_scales({b.dtype(), right}, call, "b")};
  if (call.settings.swizzle && !both.a.scale_bytes && !both.b.scale_bytes)
    refuse("scaled_matmul: --swizzle is for scales of one byte");
  return both;
}

}  // namespace goldshard
