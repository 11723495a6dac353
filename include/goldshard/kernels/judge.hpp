#pragma once

#include <concepts>
#include <iosfwd>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include <goldshard/tensor/tensor.hpp>
#include <goldshard/testing/verdict.hpp>

// The ops of `goldshard op`, without files. docs/ops.md lists them, with their inputs and options.

namespace goldshard {

using NamedTensors = std::map<std::string, Tensor>;

/// A number, a word, a dtype, or whether a switch is on.
class OptionValue {
 public:
  // NOLINTBEGIN(google-explicit-constructor)
  OptionValue(const char* word) : text_(word) {}
  OptionValue(std::string word) : text_(std::move(word)) {}
  OptionValue(DType dtype) : text_(to_string(dtype)) {}
  OptionValue(double number);
  template <std::integral Integer>
  OptionValue(Integer number) : text_(std::to_string(number)) {}
  // NOLINTEND(google-explicit-constructor)

  [[nodiscard]] const std::string& text() const { return text_; }

 private:
  std::string text_;
};

/// By the names of the flags, with underscores: `{{"eps", 1e-5}, {"out_dtype", DType::f32}}`.
using OpOptions = std::map<std::string, OptionValue>;

/// The reference results of an op: "out", and with "out.grad" among the inputs, "<input>.grad".
/// Throws InputError on an op, input or option that it does not know or cannot use.
[[nodiscard]] NamedTensors evaluate_op(const std::string& op, const NamedTensors& inputs,
                                       const OpOptions& options = {});

/// What was found about one of a kernel's results. docs/reports.md explains the fields.
struct TensorVerdict {
  std::string name;
  bool passed = false;
  /// The test that came closest to failing, and its error over what rounding can explain.
  std::string test = {};
  double ratio = 0;
  /// The least X for which the right tensor times 1 + X would have failed.
  double resolution = 0;
  /// Both are empty unless it failed.
  std::string cause = {};
  std::string explanation = {};
  Status status = Status::inconclusive;
};

struct Verdict {
  std::vector<TensorVerdict> tensors = {};
  /// For people. It is what a failed `CHECK` or `EXPECT_TRUE` prints.
  std::string report = {};
  /// It is inconclusive if nothing failed, but zeros would have passed too.
  Status status = Status::inconclusive;

  explicit operator bool() const { return status == Status::pass; }

  template <detail::AssertionResult Result>
  operator Result() const {  // NOLINT(google-explicit-constructor)
    return Result(static_cast<bool>(*this)) << *this;
  }
};

std::ostream& operator<<(std::ostream& out, const Verdict& verdict);

/// Whether rounding explains a kernel's `results` for these inputs. They are some or all of those
/// of `evaluate_op`, in a dtype that is no narrower than the inputs' or than `out_dtype`. An input
/// among them must be unchanged. The option `allow` takes names such as "tf32,overwrite".
///
///     CHECK(judge("rms_norm", {{"x", x}, {"weight", w}}, {{"out", mine}}, {{"eps", 1e-5}}));
///
/// Throws InputError as `evaluate_op` does, if there is no result, and on one that has an
/// unknown name or the wrong shape.
[[nodiscard]] Verdict judge(const std::string& op, const NamedTensors& inputs,
                            const NamedTensors& results, const OpOptions& options = {});

}  // namespace goldshard
