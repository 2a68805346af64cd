# For the cross-compile, most of whose time would go into reading libc++ again for each file.
cmake_language(DEFER CALL target_precompile_headers kapitsa PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:<algorithm$<ANGLE-R>>"
  "$<$<COMPILE_LANGUAGE:CXX>:<map$<ANGLE-R>>"
  "$<$<COMPILE_LANGUAGE:CXX>:${CMAKE_SOURCE_DIR}/csrc/base/check.h>"
  "$<$<COMPILE_LANGUAGE:CXX>:${CMAKE_SOURCE_DIR}/csrc/base/clock.h>"
  "$<$<COMPILE_LANGUAGE:CXX>:${CMAKE_SOURCE_DIR}/csrc/model/decoder.h>"
)
