# Each dependency is taken from the parent project or the system if it is there and new enough. The
# Python module's build then tries the packages that pip installed for it. The last resort is to
# clone the version that Debian 12 ships, or for nlohmann/json the first to support libc++ 19.
include(FetchContent)

find_package(Threads REQUIRED)
if(GOLDSHARD_PYTHON)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
endif()

# Sets `result` to the version of a Python package and the full path of its `file`, or to nothing.
function(goldshard_find_in_python result package file)
  execute_process(COMMAND ${Python_EXECUTABLE} -c "from importlib.metadata import distribution
found = distribution('${package}')
print(found.version, found.locate_file('${file}'), sep=';', end='')"
                  OUTPUT_VARIABLE found ERROR_QUIET)
  set(${result} ${found} PARENT_SCOPE)
endfunction()

# A header-only library. Its own CMakeLists is never run, so it adds no options, tests or installs.
# PYPI is a package's name and the headers' folder in it. Sets <package>_VERSION.
function(goldshard_find_headers package target)
  cmake_parse_arguments(arg "" "MINIMUM;GIT;TAG;INCLUDE" PYPI ${ARGN})
  if(TARGET ${target})
    return()
  endif()
  # The version is compared here because Eigen 5 turns down a request for "3.4 or later".
  find_package(${package} CONFIG QUIET)
  if(NOT TARGET ${target})
    add_library(${target} INTERFACE IMPORTED)
  elseif(NOT ${package}_VERSION VERSION_LESS arg_MINIMUM)
    set(${package}_VERSION ${${package}_VERSION} PARENT_SCOPE)
    return()
  endif()

  set(in_python "")
  if(GOLDSHARD_PYTHON AND arg_PYPI)
    goldshard_find_in_python(in_python ${arg_PYPI})
  endif()
  if(in_python)
    list(POP_FRONT in_python version headers)
    message(STATUS "Using ${package} ${version} from ${headers}")
  else()
    message(STATUS "No ${package} ${arg_MINIMUM} or later is installed: "
                   "fetching ${arg_TAG} from ${arg_GIT}")
    FetchContent_Declare(${package} GIT_REPOSITORY ${arg_GIT} GIT_TAG ${arg_TAG} GIT_SHALLOW ON
                         SOURCE_SUBDIR headers-only)
    FetchContent_MakeAvailable(${package})
    string(TOLOWER ${package} content)
    set(version ${arg_TAG})
    set(headers ${${content}_SOURCE_DIR}/${arg_INCLUDE})
  endif()
  set_target_properties(${target} PROPERTIES INTERFACE_INCLUDE_DIRECTORIES ${headers})
  set(${package}_VERSION ${version} PARENT_SCOPE)
endfunction()

goldshard_find_headers(Eigen3 Eigen3::Eigen MINIMUM 3.4
  PYPI cmeel-eigen cmeel.prefix/include/eigen3
  GIT https://gitlab.com/libeigen/eigen.git TAG 3.4.0 INCLUDE .)

if(GOLDSHARD_TOOLS)
  goldshard_find_headers(nlohmann_json nlohmann_json::nlohmann_json MINIMUM 3.10
    PYPI nlohmann-json nlohmann_json/include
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
