add_executable(kapitsa_tests EXCLUDE_FROM_ALL
  accept_test.cpp
  attention_test.cpp
  cpu_test.cpp
  delta_test.cpp
  draft_ops_test.cpp
  elementwise_test.cpp
  engine_builder_test.cpp
  experts_test.cpp
  harness.cpp
  model_test.cpp
  operands.cpp
  past_replies_test.cpp
  planner_test.cpp
  product_test.cpp
  random_model.cpp
  rounding_test.cpp
  sampler_test.cpp
  short_convolution_test.cpp
  text_encoder_test.cpp
  thread_pool_test.cpp
  thread_tuner_test.cpp
  top_choices_test.cpp
  weights.cpp
)
target_link_libraries(kapitsa_tests PRIVATE kapitsa)
target_compile_options(kapitsa_tests PRIVATE -O1)  # compiles faster; the library keeps its own level
