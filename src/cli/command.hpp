#pragma once

#include <memory>
#include <string>

#include "core/flags.hpp"
#include "io/overlap.hpp"

namespace goldshard::cli {

enum class Exit { success = 0, disagreement = 1, bad_input = 2, failure = 3 };

struct About {
  std::string name;
  std::string summary;
  /// Shown at the end of --help.
  std::string examples;
};

/// A subcommand of the program. It throws InputError for bad input.
class Command {
 public:
  virtual ~Command() = default;
  [[nodiscard]] virtual About about() const = 0;
  virtual void declare(Flags& flags) = 0;
  /// What the options name. The command is not run if an output would destroy an input.
  [[nodiscard]] virtual Paths paths() const { return {}; }
  [[nodiscard]] virtual Exit run(const Flags& flags) = 0;
};

[[nodiscard]] std::unique_ptr<Command> check_command();
[[nodiscard]] std::unique_ptr<Command> train_command();
[[nodiscard]] std::unique_ptr<Command> explain_command();
[[nodiscard]] std::unique_ptr<Command> generate_command();
[[nodiscard]] std::unique_ptr<Command> op_command();
[[nodiscard]] std::unique_ptr<Command> cases_command();
[[nodiscard]] std::unique_ptr<Command> golden_command();
[[nodiscard]] std::unique_ptr<Command> compare_command();
[[nodiscard]] std::unique_ptr<Command> conform_command();

}  // namespace goldshard::cli
