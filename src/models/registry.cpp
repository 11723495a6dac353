#include "models/architecture.hpp"

#define ADD(type)                 \
  extern const Architecture type; \
  all.push_back(&(type))

namespace goldshard::models {

std::vector<const Architecture*> architectures() {
  std::vector<const Architecture*> all;
  ADD(gpt2);
  ADD(llama);
  return all;
}

}  // namespace goldshard::models
