#include <CLI/CLI.hpp>
#include <array>
#include <csignal>
#include <cstdlib>
#include <iostream>
#include <list>
#include <new>
#include <thread>

#include "cli/command.hpp"
#include "cli/launcher.hpp"
#include "cli/terminal.hpp"
#include "core/ieee_mode.hpp"
#include "core/text.hpp"

namespace goldshard::cli {
namespace {

// In the order of --help.
constexpr std::array commands{
    check_command,  explain_command, train_command, generate_command,
    golden_command, compare_command, op_command,    conform_command,
};

struct Entry {
  std::unique_ptr<Command> command;
  Flags flags = {};
  CLI::App* parser = nullptr;
};

void register_flag(CLI::App& parser, Flag& flag) {
  const auto take = [&flag](const std::string& value) { flag.take(value); };
  if (flag.value_name.empty()) {
    parser.add_flag_callback(
        flag.name, [take] { take(""); }, flag.help);
    return;
  }
  const std::string help =
      flag.default_text.empty() ? flag.help : text(flag.help, " (", flag.default_text, ")");
  parser.add_option_function<std::string>(flag.name, take, help)
      ->type_name(flag.value_name)
      ->required(flag.required)
      ->group(flag.hidden ? "" : parser.option_defaults()->get_group())
      ->multi_option_policy(flag.name[0] == '-' ? CLI::MultiOptionPolicy::TakeLast
                                                : CLI::MultiOptionPolicy::Throw);
}

// What ends --help. It is no footer of CLI11's, whose newer versions would reflow its columns.
std::string epilogue(const std::list<Entry>& entries) {
  for (const Entry& entry : entries) {
    if (entry.parser->parsed()) return "Examples:\n" + entry.command->about().examples;
  }
  return "Exit status: 0 success, 1 failed, inconclusive or diverged, 2 bad usage or input, "
         "3 failure.\n"
         "`goldshard COMMAND --help` lists a command's options, with their defaults and examples.";
}

Exit run(int argc, char** argv) {
  CLI::App app("A CPU reference for distributed training: any split gives the dense run's bits.",
               "goldshard");
  app.set_version_flag("--version", "goldshard " GOLDSHARD_VERSION);
  app.require_subcommand(0, 1);
  std::list<Entry> entries;
  for (const auto make : commands) {
    Entry& entry = entries.emplace_back(Entry{make()});
    const About about = entry.command->about();
    entry.parser = app.add_subcommand(about.name, about.summary);
    entry.command->declare(entry.flags);
    for (Flag& flag : entry.flags.all()) register_flag(*entry.parser, flag);
  }

  try {
    app.parse(argc, argv);
  } catch (const CLI::CallForHelp&) {
    const std::string options = app.help();
    std::cout << options.substr(0, options.find_last_not_of('\n') + 1) << "\n\n"
              << epilogue(entries) << "\n";
    return Exit::success;
  } catch (const CLI::CallForVersion& request) {
    app.exit(request);
    return Exit::success;
  } catch (const CLI::ParseError& error) {
    refuse(error.what(), "; see --help");
  }
  for (Entry& entry : entries) {
    if (!entry.parser->parsed()) continue;
    refuse_overlap(entry.command->paths());
    return entry.command->run(entry.flags);
  }
  refuse("give a command, such as `goldshard check`; see --help");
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
