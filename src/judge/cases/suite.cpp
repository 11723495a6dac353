// `check_kernel`: an op's suite, with the memory around the kernel's arguments poisoned.

#include <goldshard/kernels/suite.hpp>

#include <algorithm>
#include <cstring>

#include "core/text.hpp"
#include "judge/cases/op_cases.hpp"
#include "judge/cases/search.hpp"
#include "judge/diagnosis/causes.hpp"
#include "judge/op_report.hpp"
#include "tensor/strided.hpp"

namespace goldshard {
namespace {

// Both are NaNs in f32, f16 and bf16. They differ, or a kernel that copies too far would not show.
constexpr std::uint16_t around_inputs = 0xFFFF;
constexpr std::uint16_t in_results = 0x7FFE;

Verdict fault(const std::string& name, const std::string& cause, const std::string& why) {
  return {{{name, false, "bits", HUGE_VAL, 0, cause, why, Status::fail}},
          text("FAIL: ", why, " (", cause, ")\n"),
          Status::fail};
}

}  // namespace

// A tensor's memory, between two margins that are wide enough for a tile that is not masked.
class Guarded {
 public:
  Guarded(Shape shape, DType dtype, std::uint16_t poison)
      : shape_(std::move(shape)),
        dtype_(dtype),
        bytes_(numel(shape_) * size_of(dtype)),
        poison_(poison),
        words_(bytes_ / 2 + 2 * margin, poison) {}

  [[nodiscard]] const Shape& shape() const { return shape_; }
  [[nodiscard]] DType dtype() const { return dtype_; }
  // Aligned as a GPU's memory is.
  [[nodiscard]] std::byte* data() {
    auto* start = reinterpret_cast<std::byte*>(words_.data()) + 2 * margin;
    return start - reinterpret_cast<std::uintptr_t>(start) % 256;
  }
  [[nodiscard]] Tensor value() { return Tensor::from_bytes(shape_, dtype_, data(), bytes_); }
  [[nodiscard]] bool holds(const Tensor& x) {
    return std::memcmp(data(), x.buffer().data.get(), bytes_) == 0;
  }
  [[nodiscard]] bool has_clean_margins() {
    const auto first = words_.begin() + (reinterpret_cast<std::uint16_t*>(data()) - words_.data());
    const auto is_poison = [&](std::uint16_t word) { return word == poison_; };
    return std::all_of(words_.begin(), first, is_poison) &&
           std::all_of(first + (bytes_ + 1) / 2, words_.end(), is_poison);
  }

 private:
  static constexpr std::int64_t margin = 1 << 15;

  Shape shape_;
  DType dtype_;
  std::int64_t bytes_;
  std::uint16_t poison_;
  std::vector<std::uint16_t> words_;
};

struct KernelCall::State {
  std::string op;
  cases::OpCase given;
  std::string line;
  std::map<std::string, Guarded> inputs = {};
  std::map<std::string, Guarded> buffers = {};
  NamedTensors results = {};
  NamedTensors forward = {};

  [[nodiscard]] std::optional<Verdict> overwrite() {
    const bool is_allowed = settings_for(op, given.options).allowed.contains(cause::overwrite);
    for (auto& [name, memory] : inputs) {
      if (is_allowed || (memory.has_clean_margins() && memory.holds(given.inputs.at(name))))
        continue;
      return fault(name, cause::overwrite,
                   text("The kernel changed ", name, ", or the memory around it. ",
                        advice_to_allow(cause::overwrite)));
    }
    for (auto& [name, memory] : buffers) {
      if (!is_allowed && !memory.has_clean_margins())
        return fault(name, cause::overwrite,
                     text("The kernel wrote beyond the ends of ", name, "."));
    }
    return std::nullopt;
  }
};

const NamedTensors& KernelCall::inputs() const {
  return state_.given.inputs;
}

bool KernelCall::has(const std::string& name) const {
  return state_.given.inputs.contains(name);
}

const Tensor& KernelCall::operator[](const std::string& name) const {
  if (!has(name)) refuse_absent("KernelCall", name, names_in(state_.given.inputs));
  return state_.given.inputs.at(name);
}

std::int64_t KernelCall::size(const std::string& letter) const {
  const auto& sizes = state_.given.sizes;
  if (sizes.contains(letter)) return sizes.at(letter);
  refuse(state_.op, " has no size ", excerpt(letter), "; it has ", listed(names_in(sizes), {}, 99));
}

const OpOptions& KernelCall::options() const {
  return state_.given.options;
}

double KernelCall::number(const std::string& option, std::optional<double> otherwise) const {
  const auto found = options().find(option);
  const auto value = found == options().end() ? otherwise : parse_decimal(found->second.text());
  if (!value) refuse("this case has no number for the option ", excerpt(option));
  return *value;
}

const std::string& KernelCall::line() const {
  return state_.line;
}

KernelCall::Memory KernelCall::input_memory(const std::string& name) const {
  const Tensor& x = (*this)[name];
  const auto [place, is_new] = state_.inputs.try_emplace(name, x.shape(), x.dtype(), around_inputs);
  Guarded& memory = place->second;
  if (is_new) std::memcpy(memory.data(), x.buffer().data.get(), x.byte_count());
  return {memory.data(), memory.shape(), memory.dtype()};
}

KernelCall::Memory KernelCall::result_memory(const std::string& name) const {
  const auto room = [&](const Shape& shape, DType dtype) {
    Guarded& memory = state_.buffers.try_emplace(name, shape, dtype, in_results).first->second;
    return Memory{memory.data(), shape, dtype};
  };
  if (state_.op == "attention" && name == "lse")
    return room({size("B"), size("H"), size("T")}, DType::f32);
  if (state_.op == "attention" && name == "mask.grad")
    return room({size("B"), size("H"), size("T"), size("S")}, (*this)["q"].dtype());
  const std::string owner = name.substr(0, name.rfind(".grad"));
  const bool is_gradient = owner != name && has(owner);
  if (!is_gradient && state_.forward.empty()) {
    NamedTensors inputs = state_.given.inputs;
    inputs.erase(upstream_name);
    state_.forward = evaluate_op(state_.op, inputs, options());
  }
  if (!is_gradient && !state_.forward.contains(name))
    refuse(state_.op, " has no result ", excerpt(name), "; it gives ",
           listed(names_in(state_.forward), {}, most_listed), " and gradients");
  const Tensor& like = is_gradient ? (*this)[owner] : state_.forward.at(name);
  return room(like.shape(), like.dtype());
}

void* KernelCall::checked(const Memory& memory, const std::string& name, std::size_t bytes) {
  if (size_of(memory.dtype) == static_cast<std::int64_t>(bytes)) return memory.data;
  refuse(name, " is ", memory.dtype, ", but the kernel asks for elements of ", bytes, " bytes");
}

void KernelCall::set(const std::string& name, const Tensor& value) const {
  state_.results[name] = value;
}

SuiteVerdict check_kernel(const std::string& op, const Kernel& kernel, const std::string& choices) {
  const cases::Space space = cases::space_of(op, choices);
  return cases::search(space, [&](const cases::Case& own) -> std::optional<Verdict> {
    KernelCall::State state{op, cases::case_of(op, space, own), space.line(own)};
    try {
      kernel(KernelCall(state));
    } catch (const InputError& error) {
      refuse(error.what(), " (in the case ", state.line, ")");
    } catch (const std::exception& error) {
      return fault("out", "exception", text("The kernel gave up: ", error.what()));
    }
    if (auto found = state.overwrite()) return found;
    for (auto& [name, memory] : state.buffers) state.results.try_emplace(name, memory.value());
    if (state.results.empty()) return std::nullopt;
    return cases::judge_case(op, state.given.inputs, state.results, state.given.options);
  });
}

}  // namespace goldshard
