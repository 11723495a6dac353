#pragma once

#include <goldshard/comm/backend.hpp>

// A plug-in is a shared library named libgoldshard_NAME.so that defines the two symbols below. It
// needs only this header, links nothing of goldshard's, and must be built with the
// same C++ standard library as the program.
namespace goldshard {

/// Goes up with every change to this file or backend.hpp. Other versions are refused.
inline constexpr int plugin_version = 1;

}  // namespace goldshard

extern "C" {

/// Returns `goldshard::plugin_version`.
[[gnu::visibility("default")]] int goldshard_plugin_version();

/// Makes a world, as `goldshard::Connect` does, in `backends`. A plug-in that only moves payloads
/// can leave ranks, headers and failures to the world that `connect_host` makes: threads, or
/// backend a if it was asked for as "a+b".
[[gnu::visibility("default")]] void goldshard_plugin_connect(const goldshard::WorldOptions& options,
                                                             const goldshard::Connect& connect_host,
                                                             goldshard::Backends& backends);
}
