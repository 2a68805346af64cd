add_executable(kapitsa_tests
  backend_test.cpp
  harness.cpp
  model_test.cpp
  planner_test.cpp
)
target_link_libraries(kapitsa_tests PRIVATE kapitsa)
target_compile_options(kapitsa_tests PRIVATE -O1)  # compiles faster; the library keeps its own level
