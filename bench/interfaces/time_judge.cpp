// Times a verdict through the C or the C++ interface, for verdicts.py. Both start from arrays in
// the caller's own memory. It prints the processor's seconds for the quickest call, and the MiB by
// which resident memory rose.
//
//     time_judge C|C++ SHORT LONG OP INPUTS RESULTS [OPTION VALUE]...
//
// The call is repeated for SHORT seconds, and at least once if it took less than LONG.

#include <algorithm>
#include <cmath>
#include <ctime>
#include <fstream>
#include <iostream>

#include <goldshard/kernels/judge.h>
#include <goldshard/kernels/judge.hpp>

#include "io/safetensors.hpp"
#include "tensor/dlpack.hpp"

namespace goldshard {
namespace {

struct Array {
  std::string name;
  DType dtype;
  Shape shape;
  Buffer bytes;
};

std::vector<Array> arrays_in(const std::string& path) {
  const SafetensorsReader file(path);
  std::vector<Array> all;
  for (const std::string& name : file.names())
    all.push_back({name, file.dtype(name), file.shape(name), file.read(name).buffer()});
  return all;
}

NamedTensors for_cpp(const std::vector<Array>& arrays) {
  NamedTensors all;
  for (const Array& x : arrays)
    all.emplace(x.name, Tensor::from_bytes(x.shape, x.dtype, x.bytes.data.get(), x.bytes.size));
  return all;
}

std::vector<GoldshardNamedTensor> for_c(std::vector<Array>& arrays) {
  std::vector<GoldshardNamedTensor> all;
  for (Array& x : arrays) {
    const DlpackType type = to_dlpack(x.dtype);
    all.push_back({x.name.c_str(),
                   {const_cast<std::byte*>(x.bytes.data.get()),
                    {1, 0},
                    static_cast<std::int32_t>(x.shape.size()),
                    {type.code, type.bits, type.lanes},
                    x.shape.data(),
                    nullptr,
                    0}});
  }
  return all;
}

double peak_mebibytes() {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != "VmHWM:") continue;
  double kibibytes = 0;
  status >> kibibytes;
  return kibibytes / 1024;
}

double seconds() {
  return static_cast<double>(std::clock()) / CLOCKS_PER_SEC;
}

void time_judge(const std::vector<std::string>& words) {
  const std::string& op = words.at(3);
  std::vector<Array> inputs = arrays_in(words.at(4));
  std::vector<Array> results = arrays_in(words.at(5));
  OpOptions options;
  std::string line;
  for (std::size_t i = 6; i < words.size(); i += 2) {
    options.emplace(words[i], words.at(i + 1));
    line.append(words[i]).append("=").append(words[i + 1]).append(" ");
  }
  const auto in_cpp = [&] {
    const Verdict verdict = judge(op, for_cpp(inputs), for_cpp(results), options);
    if (!verdict) throw std::runtime_error(verdict.report);
  };
  const auto in_c = [&] {
    if (goldshard_judge(op.c_str(), line.c_str(), for_c(inputs).data(), inputs.size(),
                        for_c(results).data(), results.size()) != goldshard_pass)
      throw std::runtime_error(goldshard_report());
  };
  const double before = peak_mebibytes();
  const double first = seconds();
  double least = HUGE_VAL;
  double rise = 0;
  for (int calls = 0; seconds() - first < std::stod(words[calls == 1 ? 2 : 1]); ++calls) {
    const double start = seconds();
    words[0] == "C" ? in_c() : in_cpp();
    least = std::min(least, seconds() - start);
    if (calls == 0) rise = peak_mebibytes() - before;
  }
  std::cout << least << " " << rise << "\n";
}

}  // namespace
}  // namespace goldshard

int main(int count, char** words) try {
  goldshard::time_judge({words + 1, words + count});
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
