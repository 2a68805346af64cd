# Other builds compile these only on request, but list them for clang-tidy.
add_executable(fuzz_tree EXCLUDE_FROM_ALL tree.cpp)
add_executable(fuzz_native_file EXCLUDE_FROM_ALL image.cpp mutator.cpp native_file.cpp seeds.cpp)

foreach(fuzzer fuzz_tree fuzz_native_file)
  target_link_libraries(${fuzzer} PRIVATE kapitsa)
  if(KAPITSA_SANITIZE)
    target_link_options(${fuzzer} PRIVATE -fsanitize=fuzzer)
    set_target_properties(${fuzzer} PROPERTIES EXCLUDE_FROM_ALL OFF)
  endif()
endforeach()

# Coverage of the library guides the search. That of the kernels and the mutator would only slow it.
if(KAPITSA_SANITIZE)
  target_compile_options(kapitsa PRIVATE -fsanitize=fuzzer-no-link -fno-sanitize-coverage=trace-cmp)
  target_compile_options(fuzz_tree PRIVATE -fsanitize=fuzzer-no-link)
endif()
