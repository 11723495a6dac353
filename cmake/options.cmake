# Gives one of our own targets the project's flags. All are private, so none reaches a parent
# project, and they follow the parent's on the command line, so they win over its -ffast-math.
function(goldshard_configure target)
  target_compile_features(${target} PUBLIC cxx_std_20)
  set_target_properties(${target} PROPERTIES CXX_EXTENSIONS OFF POSITION_INDEPENDENT_CODE ON)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_compile_options(${target} PRIVATE
    -fno-fast-math -ffp-contract=off
    # Neither changes a result; they let loops with sqrt or a comparison vectorize.
    -fno-math-errno -fno-trapping-math
    # A loop that clang does not vectorize is only slower.
    $<$<NOT:$<CXX_COMPILER_ID:GNU>>:-Wno-pass-failed>
    -Wall -Wextra -Wpedantic -Wshadow -Wno-missing-field-initializers
    # A parent project that sets no build type would otherwise get unoptimized kernels.
    $<$<CONFIG:>:-O2>
    $<$<CXX_COMPILER_ID:GNU>:-fno-semantic-interposition -Wno-psabi>
    $<$<BOOL:${GOLDSHARD_ARCH}>:-march=${GOLDSHARD_ARCH}>
    $<$<BOOL:${GOLDSHARD_WERROR}>:-Werror>)
  if(GOLDSHARD_SANITIZE)
    target_compile_options(${target} PRIVATE
      -fsanitize=${GOLDSHARD_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
    target_link_options(${target} PUBLIC -fsanitize=${GOLDSHARD_SANITIZE})
  endif()
endfunction()

# Compiles the sources of each folder as one unit, since most of a file's time goes to the standard
# headers. -DCMAKE_UNITY_BUILD=OFF makes a first build slower, and the next ones quicker.
function(goldshard_unite target)
  if(DEFINED CMAKE_UNITY_BUILD AND NOT CMAKE_UNITY_BUILD)
    return()
  endif()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  get_target_property(files ${target} SOURCES)
  list(FILTER files EXCLUDE REGEX /architectures/)  # Each has its own `build`.
  foreach(file IN LISTS files)
    cmake_path(NORMAL_PATH file OUTPUT_VARIABLE folder)
    cmake_path(GET folder PARENT_PATH folder)
    cmake_path(GET folder FILENAME group)
    set_source_files_properties(${file} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()

# Sets `result` to the .cpp files of the given folders.
function(goldshard_sources result)
  list(TRANSFORM ARGN APPEND /*.cpp OUTPUT_VARIABLE patterns)
  file(GLOB files CONFIGURE_DEPENDS ${patterns})
  set(${result} ${files} PARENT_SCOPE)
endfunction()
