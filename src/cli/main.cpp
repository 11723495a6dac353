#include <algorithm>
#include <array>
#include <csignal>
#include <cstdlib>
#include <iostream>
#include <new>
#include <thread>
#include <utility>

#include "cli/arguments.hpp"
#include "cli/command.hpp"
#include "cli/launcher.hpp"
#include "cli/terminal.hpp"
#include "core/ieee_mode.hpp"
#include "core/text.hpp"

namespace goldshard::cli {
namespace {

// In the order of --help.
constexpr std::array commands{
    check_command,   explain_command, train_command, generate_command, golden_command,
    compare_command, op_command,      cases_command, conform_command,
};

std::string overview() {
  std::string listing;
  for (const auto make : commands) {
    const About about = make()->about();
    listing += help_row(about.name, about.summary + ".");
  }
  return text(
      "goldshard is a bitwise-reproducible CPU reference for distributed training, and a tester "
      "of\n"
      "kernels and sharded models that needs no tolerances from you.\n\n"
      "Usage: goldshard COMMAND [OPTIONS]\n\nOptions:\n",
      help_row("-h, --help", "Print this help."), help_row("--version", "Print the version."),
      "\nCommands:\n", listing,
      "\nThe exit status is 0 for success or a pass, 1 if a verdict is a fail or inconclusive or "
      "if\n"
      "training diverged, 2 for bad usage or input, and 3 for an error while running.\n"
      "`goldshard COMMAND --help` lists a command's options, with their defaults and examples.");
}

Exit answer(std::string_view lines) {
  std::cout << lines << "\n";
  return Exit::success;
}

Exit run(int argc, char** argv) {
  if (argc < 2) refuse("give a command, such as `goldshard check`; see --help");
  std::vector<std::string> words(argv + 1, argv + argc);
  if (words[0] == "--version") return answer("goldshard " GOLDSHARD_VERSION);
  if (words.size() > 1 && asks_for_help(words[0])) std::swap(words[0], words[1]);

  for (const auto make : commands) {
    const std::unique_ptr<Command> command = make();
    const About about = command->about();
    if (about.name != words[0]) continue;
    Flags flags;
    command->declare(flags);
    if (parse_arguments(std::span(words).subspan(1), flags) == Request::run) {
      refuse_overlap(command->paths());
      return command->run(flags);
    }
    return answer(text(about.summary, ".\n\n", describe_arguments(about.name, flags),
                       "\nExamples:\n", about.examples));
  }
  if (std::any_of(words.begin(), words.end(), asks_for_help)) return answer(overview());
  refuse("unknown command ", words[0], "; see --help");
}

Exit report(std::string_view message, Exit status) {
  // Rank 0 has most likely heard of this too, and its exit makes the launcher end the job. So any
  // other process speaks only if it is still alive after a while.
  if (launched_rank() != 0) std::this_thread::sleep_for(std::chrono::seconds(5));
  std::cerr << text("goldshard: ", printable(message), "\n");
  if (launched_processes(1) == 1) return status;
  std::cout.flush();
  std::_Exit(static_cast<int>(status));  // At an ordinary exit, MPI would wait for the others.
}

Exit run_and_report(int argc, char** argv) {
  try {
    const IeeeMode mode;
    const Exit status = run(argc, argv);
    return std::cout.flush() ? status : report("cannot write to standard output", Exit::failure);
  } catch (const InputError& error) {
    return report(error.what(), Exit::bad_input);
  } catch (const std::bad_alloc&) {
    return report("out of memory", Exit::failure);
  } catch (const std::exception& error) {
    return report(error.what(), Exit::failure);
  }
}

}  // namespace
}  // namespace goldshard::cli

int main(int argc, char** argv) {
  std::signal(SIGXFSZ, SIG_IGN);  // So that passing `ulimit -f` is reported as a full disk is.
  return static_cast<int>(goldshard::cli::run_and_report(argc, argv));
}
