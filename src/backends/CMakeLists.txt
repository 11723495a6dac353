# Optional plug-ins, which the library loads at run time. They link nothing of the library's.
option(GOLDSHARD_MPI "Build the MPI plug-in if MPI is found" ${PROJECT_IS_TOP_LEVEL})
option(GOLDSHARD_NCCL "Build the NCCL plug-in if CUDA and NCCL are found" ${PROJECT_IS_TOP_LEVEL})

# The objects stand apart so that a test can link them to a double of the vendor's library.
function(goldshard_add_plugin name)
  goldshard_sources(sources ${name})
  add_library(goldshard_${name}_objects OBJECT ${sources})
  goldshard_configure(goldshard_${name}_objects)
  target_include_directories(goldshard_${name}_objects PRIVATE ${PROJECT_SOURCE_DIR}/include)

  add_library(goldshard_${name} MODULE $<TARGET_OBJECTS:goldshard_${name}_objects>)
  goldshard_configure(goldshard_${name})
  target_link_libraries(goldshard_${name} PRIVATE Threads::Threads ${ARGN})
  set_target_properties(goldshard_${name} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON
                        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/goldshard)
  install(TARGETS goldshard_${name} LIBRARY DESTINATION lib/goldshard COMPONENT ${name})
  if(TARGET goldshard_cli)
    add_dependencies(goldshard_cli goldshard_${name})
  endif()
endfunction()

if(GOLDSHARD_MPI)
  set(MPI_CXX_SKIP_MPICXX ON CACHE BOOL "Use only the C interface of MPI")
  find_package(MPI QUIET COMPONENTS CXX)
endif()
if(GOLDSHARD_MPI AND MPI_CXX_FOUND)
  goldshard_add_plugin(mpi MPI::MPI_CXX)
  target_link_libraries(goldshard_mpi_objects PRIVATE MPI::MPI_CXX)
else()
  message(STATUS "The MPI plug-in is not built")
endif()

# Sets `result` to the number that `header` defines as `macro`, or to 0.
function(goldshard_read_macro result header macro)
  file(STRINGS ${header} line REGEX "^#define +${macro} +[0-9]+" LIMIT_COUNT 1)
  string(REGEX MATCH "[0-9]+" number "${line} 0")
  set(${result} ${number} PARENT_SCOPE)
endfunction()

# No device code is compiled, so the headers and libraries are enough, wherever they came from.
if(GOLDSHARD_NCCL)
  set(places HINTS ${NCCL_ROOT} ENV NCCL_ROOT ${CUDAToolkit_ROOT} ENV CUDA_HOME ENV CUDA_PATH
             PATHS /usr/local/cuda PATH_SUFFIXES include lib64 lib)
  find_path(CUDART_INCLUDE_DIR cuda_runtime_api.h ${places})
  find_path(NCCL_INCLUDE_DIR nccl.h ${places})
  find_library(CUDART_LIBRARY cudart ${places})
  find_library(NCCL_LIBRARY NAMES nccl libnccl.so.2 ${places})
endif()
if(NOT (GOLDSHARD_NCCL AND CUDART_INCLUDE_DIR AND NCCL_INCLUDE_DIR AND CUDART_LIBRARY AND NCCL_LIBRARY))
  message(STATUS "The NCCL plug-in is not built")
  return()
endif()

# Non-blocking communicators came with NCCL 2.14, and bf16 with CUDA 11.
goldshard_read_macro(major ${NCCL_INCLUDE_DIR}/nccl.h NCCL_MAJOR)
goldshard_read_macro(minor ${NCCL_INCLUDE_DIR}/nccl.h NCCL_MINOR)
goldshard_read_macro(cuda ${CUDART_INCLUDE_DIR}/cuda_runtime_api.h CUDART_VERSION)
math(EXPR cuda "${cuda} / 1000")
if("${major}.${minor}" VERSION_LESS 2.14 OR cuda LESS 11)
  message(WARNING "The NCCL plug-in is not built: it needs NCCL 2.14 and CUDA 11 or later, but found "
          "NCCL ${major}.${minor} in ${NCCL_INCLUDE_DIR} and CUDA ${cuda} in ${CUDART_INCLUDE_DIR}.")
  return()
endif()
goldshard_add_plugin(nccl ${NCCL_LIBRARY} ${CUDART_LIBRARY})
target_include_directories(goldshard_nccl_objects SYSTEM PUBLIC
                           ${NCCL_INCLUDE_DIR} ${CUDART_INCLUDE_DIR})
