# ASan and UBSan for every target, with assertions and the standard library's bounds checks on.
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  message(FATAL_ERROR "KAPITSA_SANITIZE needs Clang with libFuzzer, not ${CMAKE_CXX_COMPILER_ID}")
endif()

set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
add_compile_options(${sanitizers} -O1 -gline-tables-only -fno-omit-frame-pointer -UNDEBUG)
add_compile_definitions(KAPITSA_SANITIZE _GLIBCXX_ASSERTIONS)
add_link_options(${sanitizers})
