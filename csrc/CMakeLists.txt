find_package(Threads REQUIRED)

add_library(kapitsa STATIC
  base/dtype.cpp
  base/file.cpp
  base/limits.cpp
  base/numa.cpp
  base/pages.cpp
  kflash/acceptance.cpp
  kflash/blend.cpp
  kflash/budget.cpp
  kflash/calibration.cpp
  kflash/candidates.cpp
  kflash/cost_model.cpp
  kflash/guesses.cpp
  kflash/row_allocation.cpp
  kflash/step_value.cpp
  kflash/tree.cpp
  kflash/tree_builder.cpp
  backend/cpu/attention_ops.cpp
  backend/cpu/cpu_backend.cpp
  backend/cpu/delta_ops.cpp
  backend/cpu/draft_ops.cpp
  backend/cpu/expert_ops.cpp
  backend/cpu/isa.cpp
  backend/cpu/kv_ops.cpp
  backend/cpu/packed_matrix.cpp
  backend/cpu/products.cpp
  backend/cpu/short_convolution.cpp
  backend/cpu/sparse_ops.cpp
  backend/cpu/stream_ops.cpp
  backend/cpu/thread_pool.cpp
  backend/cpu/thread_tuner.cpp
  cache/kv_cache.cpp
  cache/kv_pool.cpp
  cache/recurrent_state.cpp
  model/builder.cpp
  model/calibration/calibrate.cpp
  model/calibration/input_statistics.cpp
  model/calibration/rounder.cpp
  model/calibration/sensitivity.cpp
  model/decoder.cpp
  model/delta_net.cpp
  model/disk_table.cpp
  model/named_integers.cpp
  model/native_file.cpp
  model/native_format.cpp
  model/native_writer.cpp
  model/ngram_layer.cpp
  model/quantize.cpp
  model/row_coding.cpp
  model/short_convolution.cpp
  model/spec.cpp
  model/streams.cpp
  model/sublayers.cpp
  model/tensor_source.cpp
  model/vocabulary.cpp
  draft/block/backbone.cpp
  draft/block/block_drafter.cpp
  draft/block/block_model.cpp
  draft/block/dflash.cpp
  draft/block/dflash2.cpp
  draft/block/dspark.cpp
  draft/block/lilicorr.cpp
  draft/block/read_out.cpp
  draft/assistant_drafter.cpp
  draft/context_drafter.cpp
  draft/draft_history.cpp
  draft/drafter.cpp
  draft/eagle_drafter.cpp
  draft/feature_drafter.cpp
  draft/frequent_tokens.cpp
  draft/model_drafter.cpp
  draft/mtp_drafter.cpp
  draft/past_replies.cpp
  draft/prediction.cpp
  draft/suffix_index.cpp
  draft/text/pre_tokenizer.cpp
  draft/text/text_drafter.cpp
  draft/text/text_encoder.cpp
  draft/text/transcript.cpp
  draft/text/translator.cpp
  draft/trained.cpp
  engine/disk_cache.cpp
  engine/engine.cpp
  engine/growing_tree.cpp
  engine/logit_blocks.cpp
  engine/output.cpp
  engine/planner.cpp
  engine/prefix_cache.cpp
  engine/request.cpp
  engine/round.cpp
  engine/sampled_chain.cpp
  engine/sampler.cpp
  engine/scheduler.cpp
  engine/scorer.cpp
  engine/sequence.cpp
  engine/snapshot_folder.cpp
  engine/stop_matcher.cpp
  api/c_api.cpp
  api/device.cpp
  api/device_notes.cpp
  api/engine_builder.cpp
  api/kv_loss.cpp
  api/llm.cpp
)
add_library(kapitsa::kapitsa ALIAS kapitsa)

# Most of a small file's compile time goes into the standard headers, so each folder is one unit.
get_target_property(sources kapitsa SOURCES)
foreach(source IN LISTS sources)
  string(REGEX MATCH "^[a-z]+" folder ${source})
  set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder})
endforeach()
set_target_properties(kapitsa PROPERTIES UNITY_BUILD ${KAPITSA_UNITY} UNITY_BUILD_MODE GROUP)
target_include_directories(kapitsa INTERFACE $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_compile_definitions(kapitsa PRIVATE KAPITSA_VERSION="${PROJECT_VERSION}")
target_compile_features(kapitsa PUBLIC cxx_std_20)
target_link_libraries(kapitsa PUBLIC Threads::Threads)

# Compiles the CPU kernels once more, in the namespace `name` and with the given flags. Nothing else
# is built with such flags, so the library runs on any processor of its architecture.
function(kapitsa_add_isa name)
  add_library(kapitsa_${name} OBJECT
    backend/cpu/kernels/attention.cpp
    backend/cpu/kernels/attention_q8.cpp
    backend/cpu/kernels/delta.cpp
    backend/cpu/kernels/elementwise.cpp
    backend/cpu/kernels/float_product.cpp
    backend/cpu/kernels/quantized_input.cpp
    backend/cpu/kernels/quantized_product.cpp
    backend/cpu/kernels/table.cpp
    backend/cpu/kernels/rank.cpp
    backend/cpu/kernels/rounding.cpp
  )
  target_compile_definitions(kapitsa_${name} PRIVATE
    KAPITSA_ISA=${name} KAPITSA_ISA_HEADER="backend/cpu/simd/${name}.h")
  target_compile_options(kapitsa_${name} PRIVATE ${ARGN})
  set_target_properties(kapitsa_${name} PROPERTIES UNITY_BUILD ${KAPITSA_UNITY})
  target_sources(kapitsa PRIVATE $<TARGET_OBJECTS:kapitsa_${name}>)
endfunction()

set(architecture ${CMAKE_SYSTEM_PROCESSOR})
if(CMAKE_OSX_ARCHITECTURES)
  set(architecture ${CMAKE_OSX_ARCHITECTURES})
endif()

kapitsa_add_isa(portable)
if(architecture MATCHES "^(x86_64|AMD64|amd64)$")
  set(x86 -mavx2 -mfma -mf16c -mprfchw)  # the last is only a hint, which Haswell ignores
  kapitsa_add_isa(avx2 ${x86})
  if(NOT KAPITSA_SANITIZE)  # the same kernels again, and slow to compile
    kapitsa_add_isa(avxvnni ${x86} -mavxvnni)
    kapitsa_add_isa(avx512bw ${x86} -mavx512f -mavx512bw -mavx512vl)
    kapitsa_add_isa(avx512 ${x86} -mavx512f -mavx512bw -mavx512vl -mavx512vnni)
  endif()
  target_compile_definitions(kapitsa PRIVATE KAPITSA_X86)
elseif(architecture MATCHES "^(aarch64|arm64)$")
  if(APPLE)
    kapitsa_add_isa(neon)  # all Apple silicon has dot products
    kapitsa_add_isa(i8mm "SHELL:-Xclang -target-feature -Xclang +i8mm")
  else()
    kapitsa_add_isa(neon -march=armv8.2-a+dotprod)
    kapitsa_add_isa(i8mm -march=armv8.2-a+dotprod+i8mm)
  endif()
  target_compile_definitions(kapitsa PRIVATE KAPITSA_ARM)
endif()

set(with_metal OFF)
if(KAPITSA_METAL AND APPLE AND architecture STREQUAL "arm64")
  include(backend/metal/sources.cmake)
  set(metal_error "")
  if(NOT KAPITSA_REQUIRE_METAL)
    kapitsa_try_metal(metal_error)
  endif()
  if(metal_error STREQUAL "")
    set(with_metal ON)
  else()
    message(WARNING "Building without Metal, whose host does not compile: ${metal_error}")
    set(folder ${CMAKE_CURRENT_BINARY_DIR}/without_metal)
    file(WRITE ${folder}/metal_compile_error.inc "R\"message(${metal_error})message\"\n")
    target_include_directories(kapitsa PRIVATE ${folder})
  endif()
elseif(KAPITSA_REQUIRE_METAL)
  message(FATAL_ERROR "KAPITSA_REQUIRE_METAL needs KAPITSA_METAL and Apple silicon")
endif()

if(with_metal)
  kapitsa_add_metal(kapitsa)
  # Without CoreGraphics, a command-line program gets no default device.
  target_link_libraries(kapitsa PUBLIC
    "-framework Metal" "-framework Foundation" "-framework CoreGraphics")
else()
  target_sources(kapitsa PRIVATE backend/metal/absent.cpp)
endif()

if(KAPITSA_PYTHON)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(pybind11 CONFIG REQUIRED)
  pybind11_add_module(_core NO_EXTRAS
    bindings/device.cpp
    bindings/engine.cpp
    bindings/kflash.cpp
    bindings/model.cpp
    bindings/module.cpp
    bindings/python_constraint.cpp
    bindings/python_drafter.cpp
  )
  set_target_properties(_core PROPERTIES UNITY_BUILD ${KAPITSA_UNITY})
  target_link_libraries(_core PRIVATE kapitsa)
  target_compile_definitions(_core PRIVATE KAPITSA_VERSION="${PROJECT_VERSION}")
  target_compile_options(_core PRIVATE -O1)  # only conversions live here, and they compile slowly
  install(TARGETS _core DESTINATION kapitsa)
endif()
