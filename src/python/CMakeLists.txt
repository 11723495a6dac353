# The module goldshard._core, and the program beside it.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

goldshard_sources(sources .)
nanobind_add_module(_core NB_SUPPRESS_WARNINGS ${sources})
goldshard_configure(_core)
set_target_properties(_core PROPERTIES UNITY_BUILD ON)
target_compile_definitions(_core PRIVATE GOLDSHARD_VERSION="${PROJECT_VERSION}")
target_link_libraries(_core PRIVATE goldshard_tools)
# Keeps the library's names out of a process that may hold another build of it.
target_link_options(_core PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL>)

install(TARGETS _core LIBRARY DESTINATION goldshard COMPONENT python)
install(TARGETS goldshard_cli RUNTIME DESTINATION goldshard/bin COMPONENT python)
