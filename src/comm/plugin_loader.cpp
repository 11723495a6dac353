#include "comm/plugin_loader.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <vector>

#include <goldshard/comm/plugin.hpp>

#include "comm/shared_world.hpp"
#include "core/text.hpp"

namespace goldshard {
namespace {

namespace fs = std::filesystem;

// Empty if it is unknown. Linux's dladdr has only argv[0], but that of macOS has the whole path.
fs::path running_program() {
  std::error_code error;
  fs::path program = fs::read_symlink("/proc/self/exe", error);
  Dl_info image{};
  if (error && dladdr(reinterpret_cast<void*>(&running_program), &image) != 0) {
    program = fs::canonical(image.dli_fname, error);
  }
  return program;
}

// Those of GOLDSHARD_PLUGIN_PATH, and then the ones around the program.
std::vector<fs::path> plugin_folders() {
  std::vector<fs::path> folders;
  const char* variable = std::getenv("GOLDSHARD_PLUGIN_PATH");  // NOLINT(concurrency-mt-unsafe)
  for (std::string_view rest = variable != nullptr ? variable : ""; !rest.empty();) {
    const std::string_view folder = rest.substr(0, rest.find(':'));
    if (!folder.empty()) folders.emplace_back(folder);
    rest.remove_prefix(std::min(rest.size(), folder.size() + 1));
  }
  const fs::path program = running_program();
  if (!program.empty())
    folders.push_back(program.parent_path().parent_path() / "lib" / "goldshard");
  return folders;
}

std::string how_to_get(const std::string& name) {
  if (name == "mpi") return "install MPI (libopenmpi-dev and openmpi-bin) and build again";
  if (name == "nccl") return "install CUDA and NCCL 2.14 or later (libnccl-dev) and build again";
  return "choose threads, mpi, nccl, mpi+nccl or shared-memory";
}

fs::path find_plugin(const std::string& name) {
  if (name.find('/') != std::string::npos) return name;
  const std::string file = text("libgoldshard_", name, ".so");
  std::string tried;
  for (const fs::path& folder : plugin_folders()) {
    std::error_code error;
    if (fs::exists(folder / file, error)) return folder / file;
    tried += text(tried.empty() ? " in " : " or ", folder.string());
  }
  refuse("backend \"", name, "\" is not available: there is no ", file, tried, "; ",
         how_to_get(name), ", or name the plug-in's folder in GOLDSHARD_PLUGIN_PATH");
}

Connect load_plugin(const std::string& name, Connect host) {
  const std::string path = find_plugin(name).string();
  // Never closed: exceptions and buffers outlive a world.
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    refuse("backend \"", name, "\" cannot be loaded: ", dlerror(),  // NOLINT(concurrency-mt-unsafe)
           "; check that it and the libraries that it needs are installed");
  }
  const auto version = reinterpret_cast<decltype(&goldshard_plugin_version)>(
      dlsym(library, "goldshard_plugin_version"));
  const auto connect = reinterpret_cast<decltype(&goldshard_plugin_connect)>(
      dlsym(library, "goldshard_plugin_connect"));
  if (version == nullptr || connect == nullptr) {
    refuse(path, " is not a goldshard plug-in: it lacks the functions of comm/plugin.hpp");
  }
  if (version() != plugin_version) {
    refuse(path, " has version ", version(), " of the plug-in interface, but this build needs ",
           plugin_version, "; build the plug-in again");
  }
  return [connect, host = std::move(host)](const WorldOptions& options) {
    Backends backends;
    connect(options, host, backends);
    return backends;
  };
}

}  // namespace

Connect find_backend(const std::string& name) {
  if (name == "threads") return connect_threads;
  if (name == "shared-memory") return connect_shared_memory;
  std::error_code error;
  const std::size_t plus = name.find('+');
  const bool is_path = name.find('/') != std::string::npos && fs::exists(name, error);
  if (plus == std::string::npos || is_path) return load_plugin(name, connect_threads);
  return load_plugin(name.substr(plus + 1), find_backend(name.substr(0, plus)));
}

}  // namespace goldshard
