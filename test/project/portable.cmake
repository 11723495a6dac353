# Holds ROOT's library and program to what macOS and libc++ 14 to 20 have too.
#
#     cmake -DROOT=. -P test/project/portable.cmake
cmake_minimum_required(VERSION 3.22)

set(lacking
  "[^_a-z](on_exit|pipe2|memrchr|fdatasync|posix_fadvise|posix_fallocate)[(]"  # Not on macOS.
  "std::(jthread|stop_token|osyncstream|source_location|ranges::|views::)"
  "from_(cbor|msgpack|bson|ubjson)"  # They need char_traits<unsigned char> in nlohmann/json 3.11.2.
  "<(bits|ext|linux)/")

file(GLOB_RECURSE files ${ROOT}/include/*.hpp ${ROOT}/src/*.[ch]pp)
if(NOT files)
  message(FATAL_ERROR "${ROOT} has no sources")
endif()
foreach(file IN LISTS files)
  file(READ ${file} code)
  foreach(pattern IN LISTS lacking)
    if(code MATCHES "${pattern}")
      message(SEND_ERROR " ${file} uses ${CMAKE_MATCH_0}, which is not portable")
    endif()
  endforeach()
endforeach()
