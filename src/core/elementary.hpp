#pragma once

#include <cstdint>

#include <goldshard/core/dtype.hpp>

// Correctly rounded elementary functions. They call no libm, whose last bits differ by machine.
namespace goldshard {

enum class Elementary { exp, log, tanh, erf, sin, cos };

/// y[i] = function(x[i]), rounded once to `dtype`: f32, f16 or bf16, which is how `y` is stored.
void evaluate(Elementary function, const float* x, void* y, DType dtype, std::int64_t count);

/// base^exponent for a positive, finite base: within an f64 ulp, and the same on every machine.
[[nodiscard]] double portable_pow(double base, double exponent);
/// The same for the logarithm of a positive number that is not subnormal.
[[nodiscard]] double portable_log(double x);

}  // namespace goldshard
