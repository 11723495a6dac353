#pragma once

namespace goldshard::cli {

/// From now on Ctrl-C, SIGTERM and SIGUSR1 only ask the program to stop. Ctrl-C again, a second or
/// more later, ends it at once.
void catch_stop_signals();

[[nodiscard]] bool stop_was_requested();

}  // namespace goldshard::cli
