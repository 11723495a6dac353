#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace goldshard {

/// Rounds to nearest and keeps subnormals until the end of the scope, whatever the host program has
/// set: linking with -ffast-math turns on flush-to-zero for the whole process.
class IeeeMode {
 public:
  IeeeMode() : saved_(read()) {
    if ((saved_ & deviations) != 0) write(saved_ & ~deviations);
  }
  ~IeeeMode() {
    if ((saved_ & deviations) != 0) write(saved_);
  }
  IeeeMode(const IeeeMode&) = delete;
  IeeeMode& operator=(const IeeeMode&) = delete;

 private:
#if defined(__x86_64__)
  static constexpr std::uint64_t deviations = 0xe040;  // MXCSR: FZ, the rounding mode, DAZ.
  static std::uint64_t read() {
    return _mm_getcsr();
  }
  static void write(std::uint64_t mode) {
    _mm_setcsr(static_cast<unsigned>(mode));
  }
#elif defined(__aarch64__)
  static constexpr std::uint64_t deviations = 0x1c80000;  // FPCR: FZ, the rounding mode, FZ16.
  static std::uint64_t read() {
    std::uint64_t mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(std::uint64_t mode) {
    asm volatile("msr fpcr, %0" : : "r"(mode) : "memory");
  }
#else
#error "goldshard needs to know how this processor controls flush-to-zero"
#endif

  std::uint64_t saved_;
};

}  // namespace goldshard
