// A plug-in from some other release.

#include <goldshard/comm/plugin.hpp>

int goldshard_plugin_version() {
  return 0;
}

void goldshard_plugin_connect(const goldshard::WorldOptions& /*options*/,
                              const goldshard::Connect& /*connect_host*/,
                              goldshard::Backends& /*backends*/) {}
