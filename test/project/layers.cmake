# Holds every #include in ROOT's include/ and src/ to the layering, and lists those that break it.
#
#     cmake -DROOT=. -P test/project/layers.cmake
cmake_minimum_required(VERSION 3.22)

# A layer may include itself and the layers before it...
set(layers core tensor autodiff nn comm mesh parallel optim testing
           interop backends judge io model train golden compare cli python)
# ...but these only the ones named here.
set(only_comm core tensor comm)
set(only_interop core tensor interop)

# Who may include each outside library, by the first word of its header.
set(users_Eigen tensor interop)
set(users_unsupported ${users_Eigen})
set(users_nlohmann io model train golden compare cli)
set(users_nanobind python)
foreach(header mpi nccl cuda cuda_runtime cuda_runtime_api)
  set(users_${header} backends)
endforeach()

# Sets `reason` to why `file`, of `layer`, may not include `header`, or to nothing.
function(judge file layer header)
  set(reason "" PARENT_SCOPE)
  string(REGEX REPLACE "^[<\"](goldshard/)?([^/.>\"]*).*" "\\2" owner "${header}")
  string(REPLACE kernels judge owner "${owner}")  # The folder of the judge's public header.
  list(FIND layers "${layer}" own_level)
  list(FIND layers "${owner}" level)
  if(header MATCHES "[.][.]/")
    set(reason "paths start at include/ or src/" PARENT_SCOPE)
  elseif(header MATCHES "goldshard/goldshard.hpp")
    set(reason "that header holds every layer" PARENT_SCOPE)
  elseif(file MATCHES "^include/" AND level GREATER -1 AND NOT header MATCHES "^<goldshard/")
    set(reason "a public header includes only public ones" PARENT_SCOPE)
  elseif(level GREATER own_level)
    set(reason "${owner} comes after ${layer}" PARENT_SCOPE)
  elseif(level GREATER -1 AND DEFINED only_${layer} AND NOT owner IN_LIST only_${layer})
    set(reason "${layer} does not use ${owner}" PARENT_SCOPE)
  elseif(DEFINED users_${owner} AND NOT layer IN_LIST users_${owner})
    set(reason "${layer} does not use ${owner}" PARENT_SCOPE)
  elseif(DEFINED users_${owner} AND file MATCHES "^include/" AND NOT layer STREQUAL interop)
    set(reason "users must not need ${owner}" PARENT_SCOPE)
  endif()
endfunction()

get_filename_component(ROOT "${ROOT}" ABSOLUTE)
file(GLOB_RECURSE files RELATIVE ${ROOT} ${ROOT}/include/*.hpp ${ROOT}/src/*.hpp ${ROOT}/src/*.cpp)
list(REMOVE_ITEM files include/goldshard/goldshard.hpp)
if(NOT files)
  message(FATAL_ERROR "${ROOT} has no sources")
endif()

foreach(file IN LISTS files)
  string(REGEX REPLACE "^(include/goldshard|src)/([^/]*).*" "\\2" layer ${file})
  string(REPLACE kernels judge layer ${layer})
  if(NOT layer IN_LIST layers)
    message(SEND_ERROR " ${file} is in no layer")
    continue()
  endif()
  file(STRINGS ${ROOT}/${file} lines REGEX "^ *# *include")
  foreach(line IN LISTS lines)
    string(REGEX MATCH "[<\"][^>\"]*[>\"]" header "${line}")
    judge(${file} ${layer} "${header}")
    if(reason)
      message(SEND_ERROR " ${file} includes ${header}, but ${reason}")
    endif()
  endforeach()
endforeach()
