# One program, bin/goldshard_bench. Benchmarks that need the models or the file readers go in tools/.
goldshard_sources(sources .)
if(TARGET goldshard_tools)
  goldshard_sources(tool_sources tools)
endif()
if(NOT sources)
  return()
endif()

add_executable(goldshard_bench ${sources} ${tool_sources})
goldshard_configure(goldshard_bench)
target_link_libraries(goldshard_bench PRIVATE
  goldshard $<TARGET_NAME_IF_EXISTS:goldshard_tools> Eigen3::Eigen benchmark::benchmark_main)

if(TARGET goldshard_tools)
  add_executable(time_judge interfaces/time_judge.cpp)
  goldshard_configure(time_judge)
  target_link_libraries(time_judge PRIVATE goldshard_tools)
endif()

if(TARGET goldshard_mpi)
  find_package(MPI QUIET COMPONENTS CXX)
  add_executable(mpi_all_reduce peers/mpi_all_reduce.cpp)
  goldshard_configure(mpi_all_reduce)
  target_link_libraries(mpi_all_reduce PRIVATE MPI::MPI_CXX)
endif()
