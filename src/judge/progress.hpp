#pragma once

#include <cstdint>
#include <functional>
#include <utility>

namespace goldshard {

/// While it lives, it is told how far the formulas that this thread starts have come.
class Progress {
 public:
  using Show = std::function<void(std::int64_t done, std::int64_t all, const char* what)>;

  explicit Progress(Show show) : show_(std::move(show)), outer_(std::exchange(current, this)) {}
  ~Progress() { current = outer_; }
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;

  static void note(std::int64_t done, std::int64_t all, const char* what) {
    if (current != nullptr) current->show_(done, all, what);
  }

 private:
  static inline thread_local Progress* current = nullptr;
  Show show_;
  Progress* outer_;
};

}  // namespace goldshard
