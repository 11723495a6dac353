# The library: everything that has a public header. The op table has few hot loops.
goldshard_sources(sources judge judge/ops judge/cases)
add_library(goldshard_ops OBJECT ${sources})
target_compile_options(goldshard_ops PRIVATE "$<$<NOT:$<CONFIG:Debug>>:-O1;-ftree-vectorize>")
target_include_directories(goldshard_ops PRIVATE ${PROJECT_SOURCE_DIR}/include)
goldshard_sources(sources core tensor autodiff nn comm mesh parallel optim testing
                  judge/bounds judge/statistics judge/diagnosis judge/sampling)
add_library(goldshard STATIC ${sources})
add_library(goldshard::goldshard ALIAS goldshard)
foreach(target goldshard goldshard_ops)
  goldshard_configure(${target})
  goldshard_unite(${target})
endforeach()
target_sources(goldshard PRIVATE $<TARGET_OBJECTS:goldshard_ops>)
target_include_directories(goldshard PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(goldshard PUBLIC Threads::Threads PRIVATE ${CMAKE_DL_LIBS} $<BUILD_INTERFACE:Eigen3::Eigen>)
target_compile_definitions(goldshard PRIVATE EIGEN_FAST_MATH=0 EIGEN_DONT_PARALLELIZE)
# Products of f32s are exact in f64, so here a fused multiply-add gives the same bits.
set_source_files_properties(tensor/gemm_kernels.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)
if(GOLDSHARD_EIGEN_GEMM_ONLY)
  set_source_files_properties(tensor/gemm_kernels.cpp PROPERTIES
                              COMPILE_DEFINITIONS GOLDSHARD_EIGEN_GEMM_ONLY)
endif()

if(NOT GOLDSHARD_TOOLS)
  return()
endif()

find_package(Iconv REQUIRED)  # Part of the C library on Linux, but not on macOS.

# What the program is made of, apart from its flags and printing.
goldshard_sources(sources io model model/graph model/architectures model/weights train golden compare)
add_library(goldshard_tools STATIC ${sources})
# Its hot loops are the digest and those of the replay.
target_compile_options(goldshard_tools PRIVATE $<$<NOT:$<CONFIG:Debug>>:-O1>)
set_source_files_properties(train/digest.cpp PROPERTIES COMPILE_OPTIONS $<$<NOT:$<CONFIG:Debug>>:-O3>)
goldshard_sources(sources compare/replay)
add_library(goldshard_replay OBJECT ${sources})
foreach(target goldshard_replay goldshard_tools)
  goldshard_configure(${target})
  goldshard_unite(${target})
  target_link_libraries(${target} PUBLIC goldshard nlohmann_json::nlohmann_json PRIVATE Iconv::Iconv)
endforeach()
target_sources(goldshard_tools PRIVATE $<TARGET_OBJECTS:goldshard_replay>)

goldshard_sources(sources cli)
if(sources)
  add_executable(goldshard_cli ${sources})
  goldshard_configure(goldshard_cli)
  goldshard_unite(goldshard_cli)
  set_target_properties(goldshard_cli PROPERTIES OUTPUT_NAME goldshard)
  target_compile_definitions(goldshard_cli PRIVATE GOLDSHARD_VERSION="${PROJECT_VERSION}")
  # Flags and printing are slow to compile and take no time to run.
  target_compile_options(goldshard_cli PRIVATE $<IF:$<CXX_COMPILER_ID:GNU>,-Og,-O0>)
  target_link_libraries(goldshard_cli PRIVATE goldshard_tools)
endif()

# For scripts/check-builds.
goldshard_sources(sources io model model/graph model/architectures model/weights train ../scripts/builds)
add_executable(training_digests EXCLUDE_FROM_ALL ${sources})
goldshard_configure(training_digests)
target_compile_options(training_digests PRIVATE $<$<NOT:$<CONFIG:Debug>>:-O1>)
target_link_libraries(training_digests PRIVATE goldshard nlohmann_json::nlohmann_json Iconv::Iconv)
