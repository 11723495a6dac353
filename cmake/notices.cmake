# The licence notices of the libraries that are compiled into our binaries. They are read from the
# copies that this build uses, so they follow those copies' versions.

# Sets `result` to the folder in which `target` has `header`.
function(goldshard_headers_of result target header)
  get_target_property(folders ${target} INTERFACE_INCLUDE_DIRECTORIES)
  list(TRANSFORM folders REPLACE "^\\$<BUILD_INTERFACE:(.*)>$" "\\1")
  find_path(goldshard_folder ${header} HINTS ${folders} NO_CACHE NO_CMAKE_FIND_ROOT_PATH
            NO_CMAKE_PATH NO_CMAKE_ENVIRONMENT_PATH REQUIRED)
  set(${result} ${goldshard_folder} PARENT_SCOPE)
endfunction()

# Sets `result` to the distinct copyright lines of the files that match `pattern`, at any depth.
function(goldshard_copyrights result pattern)
  file(GLOB_RECURSE files ${pattern})
  set(all "")
  foreach(file IN LISTS files)
    file(STRINGS ${file} lines REGEX "Copyright(Text:| \\([cC]\\))? [0-9]" ENCODING UTF-8)
    list(APPEND all ${lines})
  endforeach()
  list(TRANSFORM all REPLACE "^.*Copyright(Text:| \\([cC]\\))? " "Copyright (c) ")
  list(REMOVE_DUPLICATES all)
  list(JOIN all "\n" all)
  set(${result} "${all}" PARENT_SCOPE)
endfunction()

# Writes THIRD_PARTY_NOTICES, and sets `result` to its path. NANOBIND adds those of the module.
function(goldshard_write_notices result)
  file(READ ${PROJECT_SOURCE_DIR}/LICENSE mit)
  string(REGEX MATCH "Permission is hereby granted.*" mit "${mit}")

  goldshard_headers_of(eigen Eigen3::Eigen Eigen/Core)
  goldshard_copyrights(owners ${eigen}/Eigen/src/Core/*.h)
  set(text "goldshard's binaries contain code from the libraries below.

===== Eigen ${Eigen3_VERSION}

${owners}

Eigen is under the Mozilla Public License 2.0, https://mozilla.org/MPL/2.0/.
It is used unchanged, and its source code is at https://gitlab.com/libeigen/eigen.
")

  if(GOLDSHARD_TOOLS)
    goldshard_headers_of(json nlohmann_json::nlohmann_json nlohmann/json.hpp)
    goldshard_copyrights(owners ${json}/nlohmann/*.hpp)
    string(APPEND text "\n===== nlohmann/json ${nlohmann_json_VERSION}\n\n${owners}\n\n${mit}")
  endif()

  if(NANOBIND IN_LIST ARGN)
    goldshard_find_in_python(found nanobind .)
    list(POP_FRONT found version packages)
    file(READ ${packages}/nanobind-${version}.dist-info/licenses/LICENSE licence)
    string(APPEND text "\n===== nanobind ${version}\n\n${licence}")
    goldshard_copyrights(owners ${NB_DIR}/ext/robin_map/*.h)
    string(APPEND text "\n===== tsl::robin_map, which is part of nanobind\n\n${owners}\n\n${mit}")
  endif()

  set(${result} ${CMAKE_CURRENT_BINARY_DIR}/THIRD_PARTY_NOTICES PARENT_SCOPE)
  file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/THIRD_PARTY_NOTICES "${text}")
endfunction()
