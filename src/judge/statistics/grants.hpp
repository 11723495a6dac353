#pragma once

#include <functional>
#include <set>
#include <string>
#include <vector>

#include "core/flags.hpp"
#include "judge/diagnosis/causes.hpp"
#include "judge/statistics/mismatch.hpp"

// Tolerance beyond that of a careful kernel: what a user allows, and the limit on what a judge
// grants unasked.
namespace goldshard {

/// The causes that --allow accepts.
using Allowed = std::set<std::string, std::less<>>;

/// The ways of keeping too few digits. Of two that would both explain an error, the first is
/// milder.
inline const std::vector<std::string> lost_digits{cause::tf32, cause::narrow_operands,
                                                  cause::narrow_accumulator};
inline const std::vector<std::string> allowable{cause::tf32, cause::narrow_operands,
                                                cause::narrow_accumulator, cause::narrow_result,
                                                cause::overwrite};
[[nodiscard]] bool is_lost_digits(std::string_view cause);

/// Throws InputError on a name that cannot be allowed.
[[nodiscard]] Allowed parse_allowed(const std::string& list);
void declare_allowed(Flags& flags, Allowed& allowed);
/// The sentence for a failure that passes once `cause` is allowed.
[[nodiscard]] std::string advice_to_allow(const std::string& cause);

/// The tests, for a kernel that may lose digits as the simulations that gave `outcomes` did.
[[nodiscard]] Mismatch mismatch_allowing(const Evidence& evidence,
                                         const std::vector<Tensor>& outcomes);
/// Whether, apart from a common factor, the errors are not much larger than those of `outcome`.
[[nodiscard]] bool scatters_like(const Evidence& evidence, const Tensor& outcome);

/// Nothing that is granted unasked excuses a larger error than this share.
inline constexpr double most_granted = 0.05;
/// The test of that, for the whole tensor and for each row. The share is of `size`, which is the
/// true values unless their terms cancel.
[[nodiscard]] Mismatch beyond_grant(const Evidence& evidence, const Tensor& size);

/// Whether the true values are themselves zero to rounding, so that zeros are a right answer. A
/// `reference` is a correct result, and `uncancelled` one for inputs with random signs.
[[nodiscard]] bool is_zero_to_rounding(const Expectation& expected, DType dtype,
                                       const std::optional<Tensor>& reference = {},
                                       const std::optional<Tensor>& uncancelled = {});

}  // namespace goldshard
