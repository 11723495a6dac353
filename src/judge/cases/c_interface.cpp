#include <goldshard/kernels/judge.h>

#include <list>
#include <sstream>

#include <goldshard/kernels/suite.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/text.hpp"
#include "tensor/dlpack.hpp"

struct GoldshardCall {
  const goldshard::KernelCall& call;
  // What the kernel has been given pointers to.
  std::list<goldshard::Shape> shapes = {};
  std::list<GoldshardTensor> tensors = {};
  // The first mistake in the kernel's requests. It is thrown once the kernel has returned.
  std::exception_ptr mistake = {};
};

namespace goldshard {
namespace {

thread_local std::string last_report;

const char* required(const char* words, const char* what) {
  if (words == nullptr) refuse(what, " is a null pointer");
  return words;
}

Tensor copy_of(const std::string& name, const GoldshardTensor& x) {
  // The CPU's memory, pinned memory of CUDA and ROCm, and CUDA's managed memory.
  const int device = x.device.device_type;
  if (device != 1 && device != 3 && device != 11 && device != 13)
    refuse(name, " is on DLPack's device type ", device, "; copy it to the CPU, which is 1");
  if (x.ndim < 0 || x.ndim > 64 || (x.ndim > 0 && x.shape == nullptr))
    refuse(name, " has ", x.ndim, " axes, and no shape that fits");
  const DType dtype = from_dlpack({x.dtype.code, x.dtype.bits, x.dtype.lanes});
  const Shape shape(x.shape, x.shape + x.ndim);
  if (numel(shape) == 0) return zeros(shape, dtype);
  if (x.data == nullptr) refuse(name, " has a null pointer for its data");
  const auto* first = static_cast<const std::byte*>(x.data) + x.byte_offset;
  return x.strides == nullptr
             ? Tensor::from_bytes(shape, dtype, first, numel(shape) * size_of(dtype))
             : copy_strided(first, dtype, shape, Shape(x.strides, x.strides + x.ndim));
}

NamedTensors copies_of(const GoldshardNamedTensor* tensors, std::size_t count) {
  if (count > 0 && tensors == nullptr) refuse("a list of tensors is a null pointer");
  NamedTensors all;
  for (std::size_t i = 0; i < count; ++i) {
    const std::string name = required(tensors[i].name, "a tensor's name");
    if (!all.emplace(name, copy_of(name, tensors[i].tensor)).second)
      refuse("two tensors are named ", excerpt(name));
  }
  return all;
}

OpOptions parse_options(const char* words) {
  OpOptions options;
  std::istringstream stream(words == nullptr ? "" : words);
  for (std::string word; stream >> word;) {
    const std::size_t equals = word.find('=');
    if (equals == std::string::npos) refuse("write an option as NAME=VALUE, not ", excerpt(word));
    options.insert_or_assign(word.substr(0, equals), word.substr(equals + 1));
  }
  return options;
}

template <class Work>
GoldshardStatus status_after(const Work& work) noexcept {
  try {
    try {
      const Verdict verdict = work();
      last_report = verdict.report;
      return static_cast<GoldshardStatus>(verdict.status);
    } catch (const std::exception& error) {
      last_report = error.what();
    }
  } catch (...) {
    last_report.clear();
  }
  return goldshard_error;
}

// What `work` returns, or zero after a mistake.
template <class Work>
auto answer(GoldshardCall* call, const char* name, const Work& work) noexcept {
  using Result = decltype(work(std::string()));
  try {
    return call == nullptr ? Result() : work(required(name, "a name"));
  } catch (...) {
    if (!call->mistake) call->mistake = std::current_exception();
    return Result();
  }
}

const GoldshardTensor* lent(GoldshardCall& call, const KernelCall::Memory& memory) {
  const DlpackType type = to_dlpack(memory.dtype);
  Shape& shape = call.shapes.emplace_back(memory.shape);
  Shape& strides = call.shapes.emplace_back(shape.size(), 1);
  for (std::size_t i = shape.size(); i > 1; --i) strides[i - 2] = strides[i - 1] * shape[i - 1];
  return &call.tensors.emplace_back(GoldshardTensor{memory.data,
                                                    {1, 0},
                                                    static_cast<std::int32_t>(shape.size()),
                                                    {type.code, type.bits, type.lanes},
                                                    shape.data(),
                                                    strides.data(),
                                                    0});
}

}  // namespace
}  // namespace goldshard

GoldshardStatus goldshard_judge(const char* op, const char* options,
                                const GoldshardNamedTensor* inputs, size_t input_count,
                                const GoldshardNamedTensor* results, size_t result_count) {
  using namespace goldshard;
  return status_after([&] {
    return judge(required(op, "the op's name"), copies_of(inputs, input_count),
                 copies_of(results, result_count), parse_options(options));
  });
}

GoldshardStatus goldshard_check_kernel(const char* op, const char* choices, GoldshardKernel kernel,
                                       void* user) {
  using namespace goldshard;
  return status_after([&] {
    if (kernel == nullptr) refuse("the kernel is a null pointer");
    const auto run = [&](const KernelCall& own) {
      GoldshardCall call{own};
      const int code = kernel(&call, user);
      if (call.mistake) std::rethrow_exception(call.mistake);
      if (code != 0) throw Error(text("it returned ", code));
    };
    return check_kernel(required(op, "the op's name"), run, choices == nullptr ? "" : choices);
  });
}

const GoldshardTensor* goldshard_input(GoldshardCall* call, const char* name) {
  return goldshard::answer(call, name, [&](const std::string& own) {
    return call->call.has(own) ? goldshard::lent(*call, call->call.input_memory(own)) : nullptr;
  });
}

const GoldshardTensor* goldshard_result(GoldshardCall* call, const char* name) {
  return goldshard::answer(call, name, [&](const std::string& own) {
    return goldshard::lent(*call, call->call.result_memory(own));
  });
}

const char* goldshard_option(GoldshardCall* call, const char* name) {
  return goldshard::answer(call, name, [&](const std::string& own) {
    const auto found = call->call.options().find(own);
    return found == call->call.options().end() ? nullptr : found->second.text().c_str();
  });
}

const char* goldshard_report(void) {
  return goldshard::last_report.c_str();
}
