#include <iostream>
#include <span>

#include "cli/command.hpp"
#include "cli/job_options.hpp"
#include "cli/json_output.hpp"
#include "cli/terminal.hpp"
#include "core/text.hpp"
#include "io/token_tables.hpp"
#include "train/generate.hpp"

namespace goldshard::cli {
namespace {

class GenerateCommand final : public Command {
 public:
  [[nodiscard]] About about() const override {
    return {"generate", "Decode greedily, with a KV cache, on any sharding of a model",
            "  goldshard generate --prompt-ids 1,2,3 --max-new-tokens 8 --tp 3\n"
            "  goldshard generate --model path/to/gpt2 --prompt-ids 464,3139,286 --quantize 4"};
  }

  void declare(Flags& flags) override {
    flags.add(
        {.name = "--prompt-ids",
         .value_name = "ID,ID,...",
         .help = "The prompt, as token ids",
         .parse = [this](const std::string& list) { decoding_.prompt = parse_token_row(list); },
         .required = true});
    flags.number("--max-new-tokens", decoding_.new_tokens, {0},
                 "Number of tokens to generate. There is no stop token");
    flags
        .choice("--quantize", format_.bits,
                {{"2", 2}, {"3", 3}, {"4", 4}, {"5", 5}, {"6", 6}, {"8", 8}},
                "Quantize the weights of the blocks' linear layers to this many bits")
        .default_text = "off";
    flags.choice("--group-size", format_.group_size, {{"32", 32}, {"64", 64}, {"128", 128}},
                 "How many weights share a scale, with --quantize");
    flags.toggle("--no-cache", no_cache_, "Use no KV cache. Results do not depend on it");
    options_.declare_for_inference(flags);
    // A script may pass one set of options to every command.
    const std::size_t shown = flags.all().size();
    options_.declare_for_training(flags);
    for (Flag& flag : std::span(flags.all()).subspan(shown)) flag.hidden = flag.name != "--harsh";
  }

  Exit run(const Flags& flags) override {
    if (flags.given("--quantize")) {
      decoding_.quantization = format_;
    } else if (flags.given("--group-size")) {
      refuse("--group-size needs --quantize");
    }
    if (flags.given("--linear-format"))
      refuse("generate cannot run linear layers in a --linear-format; it has --quantize");
    const ScopedOpThreads threads(options_.threads);
    const std::optional<Generation> result = decode();
    if (!result) return Exit::success;
    for (const Flag& flag : flags.all()) {
      if (flag.hidden && flag.given)
        std::cerr << text("goldshard: generate does not train, so ", flag.name, " has no effect\n");
    }
    print(*result);
    return Exit::success;
  }

 private:
  [[nodiscard]] std::optional<Generation> decode() const {
    StatusLine status;
    GenerateOptions decoding = decoding_;
    decoding.dtype = options_.recipe.dtype;
    decoding.use_cache = !no_cache_;
    decoding.run = options_.run_options();
    decoding.on_progress = [&](std::int64_t done) {
      status.count(done, decoding_.new_tokens, "tokens");
    };
    const ModelSource model = options_.model_source();
    validate(decoding, model.config);
    options_.require_memory(estimate_generation(model.config, options_.layout, decoding),
                            options_.layout);
    print_warnings(model.config);
    return generate(model, options_.layout, decoding);
  }

  void print(const Generation& result) const {
    if (options_.json) {
      print_json({{"tokens", result.tokens}, {"digest", result.digest.hex()}});
      return;
    }
    std::string ids;
    for (const std::int64_t id : result.tokens) ids += text(ids.empty() ? "" : ",", id);
    std::cout << text("tokens  ", ids, "\ndigest  ", result.digest.hex(), "\n");
  }

  JobOptions options_;
  GenerateOptions decoding_;
  Quantization format_;
  bool no_cache_ = false;
};

}  // namespace

std::unique_ptr<Command> generate_command() {
  return std::make_unique<GenerateCommand>();
}

}  // namespace goldshard::cli
