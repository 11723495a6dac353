#include "model/architecture.hpp"

#define ADD(type)                 \
  extern const Architecture type; \
  all.push_back(&(type))

namespace goldshard::models {

std::vector<const Architecture*> architectures() {
  std::vector<const Architecture*> all;
  ADD(deepseek_v3);
  ADD(gemma2);
  ADD(gemma3);
  ADD(gemma3_text);
  ADD(gpt2);
  ADD(gpt_neox);
  ADD(gpt_oss);
  ADD(granite);
  ADD(llama);
  ADD(mistral);
  ADD(mixtral);
  ADD(olmo2);
  ADD(phi3);
  ADD(qwen2);
  ADD(qwen3);
  ADD(qwen3_moe);
  ADD(smollm3);
  return all;
}

}  // namespace goldshard::models
