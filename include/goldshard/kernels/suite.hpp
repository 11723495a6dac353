#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include <goldshard/kernels/judge.hpp>

// Runs a kernel on an op's hard cases. docs/kernels.md describes them.

namespace goldshard {

/// One case, as a kernel gets it. A name that the case lacks is an InputError.
class KernelCall {
 public:
  /// Row-major elements that last until the kernel returns.
  struct Memory {
    void* data;
    Shape shape;
    DType dtype;
  };
  struct State;
  explicit KernelCall(State& state) : state_(state) {}

  /// An input's elements, with NaNs before and after them. `T` must have the size of its dtype.
  template <class T>
  [[nodiscard]] const T* input(const std::string& name) const {
    return static_cast<const T*>(checked(input_memory(name), name, sizeof(T)));
  }
  /// Room for a result, full of NaNs. Each result that the kernel asks for is judged, and a kernel
  /// that asks for none declines the case.
  template <class T>
  [[nodiscard]] T* result(const std::string& name) const {
    return static_cast<T*>(checked(result_memory(name), name, sizeof(T)));
  }
  [[nodiscard]] Memory input_memory(const std::string& name) const;
  [[nodiscard]] Memory result_memory(const std::string& name) const;

  /// The same for a kernel that works on tensors.
  [[nodiscard]] const Tensor& operator[](const std::string& name) const;
  [[nodiscard]] const NamedTensors& inputs() const;
  void set(const std::string& name, const Tensor& value) const;

  /// Whether the case has that optional input.
  [[nodiscard]] bool has(const std::string& name) const;
  /// By its letter in the op's shapes. Where a shape has "...", that is one axis of size "rows".
  [[nodiscard]] std::int64_t size(const std::string& letter) const;
  [[nodiscard]] const OpOptions& options() const;
  /// An option's value, or `otherwise` if the case leaves it out.
  [[nodiscard]] double number(const std::string& option,
                              std::optional<double> otherwise = {}) const;
  /// The choices that give just this case. Print them if the kernel may crash.
  [[nodiscard]] const std::string& line() const;

 private:
  static void* checked(const Memory& memory, const std::string& name, std::size_t bytes);

  State& state_;
};

using Kernel = std::function<void(const KernelCall&)>;

/// After a failure, it is the verdict on the failing case. It is inconclusive if no case passed.
struct SuiteVerdict : Verdict {
  /// The choices that give just the failing case, if there is one.
  std::string failing_case = {};
  std::int64_t passed = 0;
  /// Cases that could show nothing, as when the right result overflows.
  std::int64_t uncounted = 0;
  std::int64_t declined = 0;
};

/// Runs `kernel` on the op's hard cases until one fails, and then shrinks that one. `choices` say
/// what the kernel supports, as in "dtype=f16|bf16 D=64|128 T=1..4096 window=any".
///
///     CHECK(check_kernel("softmax", [](const KernelCall& call) {
///       my_softmax(call.input<float>("x"), call.result<float>("out"), call.size("rows"),
///                  call.size("N"));
///     }));
///
/// Throws InputError on an op or a choice that it does not know, and passes on the kernel's own.
/// Any other `std::exception` of the kernel's is a failure.
[[nodiscard]] SuiteVerdict check_kernel(const std::string& op, const Kernel& kernel,
                                        const std::string& choices = "");

}  // namespace goldshard
