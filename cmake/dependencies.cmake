# Each dependency is taken from the parent project or the system if it is there. Otherwise it is
# downloaded, in the version that Debian 12 ships, which is the one that CI tests. The exception is
# nlohmann/json, whose 3.11.3 is the first to support libc++ 19 and later.
include(FetchContent)

find_package(Threads REQUIRED)

# A header-only library. Its own CMakeLists is never run, so it adds no options, tests or installs.
function(goldshard_find_headers package target)
  cmake_parse_arguments(arg "" "MINIMUM;GIT;TAG;INCLUDE" "" ${ARGN})
  if(TARGET ${target})
    return()
  endif()
  # The version is compared here because Eigen 5 turns down a request for "3.4 or later".
  find_package(${package} CONFIG QUIET)
  if(TARGET ${target})
    if(${package}_VERSION VERSION_LESS arg_MINIMUM)
      message(FATAL_ERROR "goldshard needs ${package} ${arg_MINIMUM} or later, but found "
              "${${package}_VERSION}. To download it instead, configure with "
              "-DCMAKE_DISABLE_FIND_PACKAGE_${package}=ON.")
    endif()
    return()
  endif()
  message(STATUS "${package} is not installed: fetching ${arg_TAG} from ${arg_GIT}")
  FetchContent_Declare(${package} GIT_REPOSITORY ${arg_GIT} GIT_TAG ${arg_TAG} GIT_SHALLOW ON
                       SOURCE_SUBDIR headers-only)
  FetchContent_MakeAvailable(${package})
  string(TOLOWER ${package} content)
  add_library(${target} INTERFACE IMPORTED)
  target_include_directories(${target} INTERFACE ${${content}_SOURCE_DIR}/${arg_INCLUDE})
endfunction()

goldshard_find_headers(Eigen3 Eigen3::Eigen MINIMUM 3.4
  GIT https://gitlab.com/libeigen/eigen.git TAG 3.4.0 INCLUDE .)

if(GOLDSHARD_TOOLS)
  goldshard_find_headers(nlohmann_json nlohmann_json::nlohmann_json MINIMUM 3.10
    GIT https://github.com/nlohmann/json.git TAG v3.11.3 INCLUDE include)
endif()

if(PROJECT_IS_TOP_LEVEL AND BUILD_TESTING)
  goldshard_find_headers(doctest doctest::doctest MINIMUM 2.4.8
    GIT https://github.com/doctest/doctest.git TAG v2.4.9 INCLUDE .)

  find_package(benchmark CONFIG QUIET)
  if(NOT TARGET benchmark::benchmark_main)
    message(STATUS "Google Benchmark is not installed: fetching v1.7.1")
    foreach(feature TESTING INSTALL WERROR)
      set(BENCHMARK_ENABLE_${feature} OFF)
    endforeach()
    FetchContent_Declare(benchmark GIT_REPOSITORY https://github.com/google/benchmark.git
                         GIT_TAG v1.7.1 GIT_SHALLOW ON)
    FetchContent_MakeAvailable(benchmark)
  endif()
endif()
