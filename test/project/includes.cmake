# Which standard headers include each other changes with every compiler. So a file in ROOT that uses
# one of these names must include its header, itself or through the header of its own name.
#
#     cmake -DROOT=. -P test/project/includes.cmake
cmake_minimum_required(VERSION 3.22)

set(algorithm "(adjacent_find|all_of|any_of|clamp|copy|copy_if|copy_n|count|count_if|equal|fill|\
fill_n|find|find_first_of|find_if|for_each|generate|is_sorted|lower_bound|max|max_element|min|\
min_element|minmax_element|mismatch|none_of|nth_element|partition_point|remove_if|replace|reverse|\
rotate|search|shuffle|sort|stable_sort|transform|unique|upper_bound)[(<]")
set(array "array[ <{]")
set(bit "(bit_cast|bit_ceil|bit_floor|bit_width|count[lr]_zero|has_single_bit|popcount)[(<]")
set(cmath "(ceil|copysign|cos|erf|exp|floor|fma|frexp|isfinite|isinf|isnan|ldexp|llround|log|log2|\
lround|nearbyint|nextafter|pow|round|signbit|sin|sqrt|tanh|trunc)[(]")
set(cstring "(memcmp|memcpy|memset|strerror|strlen)[(]")
set(limits "numeric_limits<")
set(numeric "(accumulate|gcd|inner_product|iota|lcm|partial_sum)[(]")
set(sstream "[io]?stringstream")
set(utility "(as_const|exchange)[(]")

get_filename_component(ROOT "${ROOT}" ABSOLUTE)
set(files)
foreach(folder include src test examples bench)
  file(GLOB_RECURSE found RELATIVE ${ROOT} ${ROOT}/${folder}/*.[ch]pp)
  list(APPEND files ${found})
endforeach()
if(NOT files)
  message(FATAL_ERROR "${ROOT} has no sources")
endif()

foreach(file IN LISTS files)
  file(READ ${ROOT}/${file} code)
  set(visible "${code}")
  string(REGEX REPLACE "[.]cpp$" ".hpp" twin ${file})
  if(EXISTS ${ROOT}/${twin})
    file(READ ${ROOT}/${twin} header_code)
    string(APPEND visible "${header_code}")
  endif()
  foreach(header algorithm array bit cmath cstring limits numeric sstream utility)
    if(NOT visible MATCHES "#include <${header}>" AND code MATCHES "std::${${header}}")
      message(SEND_ERROR " ${file} needs <${header}> for ${CMAKE_MATCH_0}")
    endif()
  endforeach()
endforeach()
