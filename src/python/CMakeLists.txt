# The module goldshard._core, and the program beside it.
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

# A wheel for the stable ABI leaves all that depends on Python's version to nanobind-backend.
if(SKBUILD_SABI_VERSION)
  set(split_mode BACKEND_MODULE nanobind_backend)
endif()
goldshard_sources(sources .)
nanobind_add_module(_core NB_SUPPRESS_WARNINGS ${sources} ${split_mode})
goldshard_configure(_core)
goldshard_unite(_core)
target_compile_definitions(_core PRIVATE GOLDSHARD_VERSION="${PROJECT_VERSION}")
target_link_libraries(_core PRIVATE goldshard_tools)
# Keeps the library's names out of a process that may hold another build of it.
target_link_options(_core PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL>)

install(TARGETS _core LIBRARY DESTINATION goldshard COMPONENT python)
install(TARGETS goldshard_cli RUNTIME DESTINATION goldshard/bin COMPONENT python)
if(SKBUILD)
  goldshard_write_notices(notices NANOBIND)
  install(FILES ${notices} DESTINATION ${SKBUILD_METADATA_DIR}/licenses COMPONENT python)
endif()
