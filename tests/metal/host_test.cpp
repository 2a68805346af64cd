// What the Metal host promises, as the stand-in sees it.
#include <algorithm>
#include <array>
#include <chrono>
#include <thread>

#include "api/device.h"
#include "backend/metal/device.h"
#include "backend/metal/metal_backend.h"
#include "backend/metal/probe.h"
#include "base/clock.h"
#include "controls.h"
#include "harness.h"
#include "kapitsa/llm.h"
#include "random_model.h"

namespace kapitsa::testing {
namespace {

using emulation::value;
using metal::Probe;

class Setting {
 public:
  Setting(const char* name, int64_t chosen) : name_(name), usual_(value(name)) {
    value(name) = chosen;
  }
  ~Setting() { value(name_) = usual_; }

 private:
  const char* name_;
  int64_t usual_;
};

void check_fails(const std::function<void()>& action, std::string_view expected) {
  std::string message = "no error";
  try {
    action();
  } catch (const Error& error) {
    message = error.what();
  }
  CHECK(message.find(expected) != std::string::npos && message.find('\n') == std::string::npos,
        message);
}

void check_nothing_is_alive() { CHECK(value("live_objects") == 0, value("live_objects")); }

void add(Backend& backend, Rows from, Rows to) { backend.combine(Combine::kAdd, from, {}, to, 0); }

void check_adds(Backend& backend) {
  Probe probe(backend);
  const Rows from = probe.rows(1, 1);
  const Rows to = probe.zeros(1, 1);
  add(backend, from, to);
  backend.finish();
  CHECK(*to.data == *from.data, *to.data);
}

TEST(host_builds_every_kernel) {
  const auto device = metal::Device::open();
  for (const metal::Shader& shader : metal::shaders()) device->kernel(shader.kernel);
}

TEST(the_self_test_passes_and_runs_every_kernel) {
  const auto runs = [](const metal::Shader& shader) {
    return value((std::string("ran ") + shader.kernel).c_str());
  };
  std::vector<int64_t> before;
  std::ranges::transform(metal::shaders(), std::back_inserter(before), runs);
  const std::optional<std::string> fault = api::test_metal("");
  CHECK(!fault, fault.value_or(""));
  for (size_t at = 0; at < before.size(); ++at) {
    CHECK(runs(metal::shaders()[at]) > before[at], metal::shaders()[at].kernel);
  }
  check_nothing_is_alive();
}

// Short, for the planted faults.
TEST(the_trials_of_qwen4s_kernels_pass) {
  const std::optional<std::string> fault = metal::self_test(metal::kSparsePart);
  CHECK(!fault, fault.value_or(""));
}

TEST(host_opening_fails_with_metals_message_and_leaks_nothing) {
  struct Case {
    const char* setting;
    int value;
    const char* message;
  };
  for (const auto& [setting, chosen, message] :
       {Case{"no_device", 1, "no Apple GPU"},
        {"family", 6, "lacks simdgroup matrices"},
        {"failing_buffer", 2, "cannot make a buffer"},
        {"longest_buffer", 1 << 21, "exceeds the 2.09715 MB of a Metal buffer"},
        {"working_set", 1 << 21, "iogpu.wired_limit_mb"}}) {
    const Setting injected(setting, chosen);
    check_fails([] { metal::make_backend(); }, message);
    check_nothing_is_alive();
  }
}

TEST(the_library_takes_the_cpu_for_a_model_that_metal_cannot_run) {
  const RandomModelFile file({.types = {DType::kF32}, .hybrid = true, .delta_key_size = 288});
  const std::string& path = file.path();
  LoadOptions options;
  {
    const Llm llm(path, options);
    const std::string_view reason = llm.device_reason();
    CHECK(llm.device().starts_with("cpu"), llm.device());
    CHECK(reason.starts_with("Metal cannot run the model: ") &&
              reason.find("keys of up to 256") != std::string::npos,
          reason);
  }
  options.device = "metal";
  check_fails([&] { const Llm llm(path, options); }, "keys of up to 256");
  check_nothing_is_alive();
}

// The stand-in is slower by orders of magnitude.
TEST(the_library_takes_the_cpu_if_that_is_clearly_faster) {
  const RandomModelFile file({.types = {DType::kF32}});
  const auto chosen = [&] {
    LoadOptions options;
    options.kv = "f16";
    options.threads = 1;
    return Llm(file.path(), options).device();
  };
  CHECK(chosen().starts_with("cpu"), "at first");
  const int64_t before = value("dispatches");
  CHECK(chosen().starts_with("cpu") && value("dispatches") == before, "from then on");
}

TEST(a_model_of_over_half_the_memory_stays_on_metal_and_says_so) {
  const RandomModelFile file({.types = {DType::kF32}, .hidden = 40});  // that no test has timed
  const NativeFile model(file.path());
  api::Device device("auto", 1);
  CHECK(!device.take_cpu_if_faster(model, model.weight_bytes()), device.reason());
  CHECK(device.reason().find("too large to be timed") != std::string::npos, device.reason());
}

TEST(host_builds_a_pipeline_on_first_use_and_passes_on_metals_message) {
  const int64_t before = value("pipelines");
  check_adds(*metal::make_backend());
  CHECK(value("pipelines") == before + 1, value("pipelines") - before);
  const Setting wrong("failing_library", 1);
  check_fails([] { check_adds(*metal::make_backend()); }, "unknown type name 'an'");
  const Setting broken("failing_pipeline", 1);
  check_fails([] { check_adds(*metal::make_backend()); }, "combine: Threadgroup memory size");
  const Setting narrow("most_threads", 128);
  check_fails([] { check_adds(*metal::make_backend()); }, "cannot run it with 8 simdgroups");
  check_nothing_is_alive();
}

TEST(a_kernel_that_cannot_be_built_refuses_only_the_models_that_need_it) {
  const Setting wide("broken_attend_512", 1);
  const Setting six_bits("broken_product_q6_32", 1);
  const Setting long_keys("broken_delta_advance_256", 1);
  const auto backend = metal::make_backend();
  CHECK(!metal::self_test(metal::kCommonPart), "");
  check_fails([&] { backend->delta_bytes({1, 1, 256, 8, 4, false}); }, "delta_advance_256");
  check_fails([&] { backend->kv_block_bytes({1, 1, 512}); }, "cannot compile attend_512");
  check_fails([&] { Probe(*backend).weights({DType::kQ6, 1, 32}); },
              "cannot compile product_q6_32");
}

TEST(host_requests_residency_again_while_it_is_idle) {
  const auto backend = metal::make_backend();
  check_adds(*backend);
  const int64_t before = value("residency_requests");
  for (int waits = 0; waits < 6000 && value("residency_requests") == before; ++waits) {
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }
  CHECK(value("residency_requests") > before, "");
}

TEST(host_works_on_macos_14_and_without_a_default_device) {
  for (const char* setting : {"old_system", "no_default_device"}) {
    const Setting injected(setting, 1);
    check_adds(*metal::make_backend());
    check_nothing_is_alive();
  }
}

TEST(host_keeps_all_that_it_uses_in_the_residency_set) {
  const int64_t before = value("unwired");
  const auto backend = metal::make_backend();
  check_adds(*backend);
  check_adds(*backend);
  CHECK(value("unwired") == before, value("unwired") - before);
}

TEST(host_refuses_all_work_after_a_failed_command_buffer) {
  for (const auto& [setting, message] : {std::pair{"failing_commands", "Impacting Interactivity"},
                                         {"failing_encoder", "cannot make a command buffer"}}) {
    const auto backend = metal::make_backend();
    const Setting injected(setting, 2);  // not the last of the pass
    Probe probe(*backend);
    const Rows rows = probe.rows(1, 1);
    const auto long_pass = [&] {
      for (int count = 0; count < 300; ++count) add(*backend, rows, rows);
      backend->finish();
    };
    check_fails(long_pass, message);
    check_fails(long_pass, message);
    check_fails([&] { backend->finish(); }, message);
    check_adds(*metal::make_backend());
  }
  const Setting silent("silent_errors", 1);
  const Setting injected("failing_commands", 1);
  check_fails([] { check_adds(*metal::make_backend()); }, "Metal gave no reason");
  check_nothing_is_alive();
}

TEST(host_goes_on_after_a_nil_buffer_with_nothing_left_recorded) {
  const auto backend = metal::make_backend();
  Probe probe(*backend);
  const Rows from = probe.rows(1, 1);
  const Rows to = probe.zeros(1, 1);
  add(*backend, from, to);
  const Setting injected("failing_buffer", 1);
  check_fails([&] { backend->allocate(8); }, "out of memory");
  CHECK(*to.data == *from.data, *to.data);
  check_adds(*backend);
}

TEST(host_puts_a_barrier_only_where_one_operation_needs_another) {
  const auto backend = metal::make_backend();
  Probe probe(*backend);
  const std::array rows = {probe.rows(2, 8), probe.rows(2, 8), probe.rows(2, 8)};
  const auto barriers = [&](const std::function<void()>& second) {
    const int64_t before = value("barriers");
    backend->scale(rows[0], 2, rows[1], false);
    second();
    backend->finish();
    return value("barriers") - before - 1;
  };
  CHECK(barriers([&] { add(*backend, rows[0], rows[2]); }) == 0, "both read");
  CHECK(barriers([&] { add(*backend, rows[1], rows[2]); }) == 1, "a read after a write");
  CHECK(barriers([&] { add(*backend, rows[2], rows[0]); }) == 1, "a write after a read");
  CHECK(barriers([&] { backend->scale(rows[1], 3, rows[2], false); }) == 0, "row by row");
  CHECK(rows[2].data[9] == 3 * (2 * rows[0].data[9]), rows[2].data[9]);
  const auto halves = [&](int index) { return in_pieces(rows[index], 4); };
  CHECK(barriers([&] { backend->scale(halves(1), 1, halves(2), false); }) == 1, "other rows");
  const Rows shifted = {rows[1].data + 4, 2, 4};
  CHECK(barriers([&] { backend->scale(shifted, 1, {rows[2].data, 2, 4}, false); }) == 1, "a part");
}

// A tree of 8 rows, in two passes unless `first` is 0. Three heads share each KV head.
void check_storing_in_attention(Backend& backend, int size, int history, int first, int barriers) {
  Probe probe(backend);
  const KvShape shape = {1, 2, size};
  const KfTree tree =
      make_tree(std::array{0, 1, 2, 3, 4, 5, 6, 7}, std::array{-1, 0, 0, 1, 2, 4, 1, 5});
  const Rows keys = probe.rows(history + 8, 2 * size);
  const Rows values = probe.rows(history + 8, 2 * size);
  const Rows queries = probe.rows(8 - first, 6 * size);
  const auto run = [&](bool fused) {
    const std::vector<std::byte*> blocks = probe.blocks(shape, history + 8);
    Segment segment = {.blocks = blocks, .count = history + first};
    const KvLayer cache = {shape, 0, {&segment, 1}};
    backend.store_kv(cache, slice(keys, 0, segment.count), slice(values, 0, segment.count), {});
    backend.finish();
    segment = {blocks, history, &tree, first, 8 - first};
    const AttentionInputs in = {.keys = slice(keys, history + first, segment.count),
                                .values = slice(values, history + first, segment.count),
                                .queries = queries};
    const Rows out = probe.zeros(queries.count, queries.width);
    const int64_t before = value("barriers");
    fused ? backend.store_and_attend(cache, in, out)
          : backend.Backend::store_and_attend(cache, in, out);
    backend.finish();
    CHECK(!fused || value("barriers") - before == barriers, "history ", history);
    const std::span results = metal::values_of(out);
    std::vector<uint16_t> stored(size_t{8} * 4 * size);
    for (int row = 0; row < 8; ++row) {
      backend.read_kv(shape, blocks, history + row, &stored[size_t{4} * size * row]);
    }
    backend.finish();
    return std::pair(std::vector(results.begin(), results.end()), stored);
  };
  CHECK(run(true) == run(false), "size ", size, " history ", history);
}

TEST(host_stores_a_short_tree_in_attention_with_the_same_bits) {
  const auto backend = metal::make_backend();
  check_storing_in_attention(*backend, 8, 253, 0, 2);   // across two splits
  check_storing_in_attention(*backend, 8, 318, 6, 2);   // with a simdgroup for each step
  check_storing_in_attention(*backend, 260, 14, 0, 1);  // with three threadgroups for a KV head
  // With room for only three rows' splits, the tree is cut, and is stored beforehand.
  check_storing_in_attention(*metal::make_backend(0, {.scratch_bytes = 1440}), 8, 253, 0, 7);
}

TEST(host_gates_two_types_of_one_kernel_with_the_bits_of_separate_products) {
  const auto backend = metal::make_backend();
  Probe probe(*backend);
  for (const auto& [gate, up] : {std::pair{"iq3s", "iq4xs"}, {"a4g64f16", "a4g128f16"}}) {
    const std::array weights = {probe.weights({dtype_from_name(gate), 20, 300}),
                                probe.weights({dtype_from_name(up), 20, 300})};
    for (const int rows : {1, 5}) {
      const Rows in = probe.rows(rows, 300);
      const auto run = [&](bool fused) {
        const std::array out = {Projection{weights[0], nullptr, probe.zeros(rows, 20)},
                                Projection{weights[1], nullptr, probe.zeros(rows, 20)}};
        fused ? backend->project_and_glu({}, in, out, {})
              : backend->Backend::project_and_glu({}, in, out, {});
        backend->finish();
        return metal::values_of(out[0].out);
      };
      CHECK(std::ranges::equal(run(true), run(false)), gate, " at ", rows);
    }
  }
}

TEST(host_holds_a_freed_buffer_until_its_operation_has_run) {
  const auto backend = metal::make_backend();
  Probe probe(*backend);
  const Rows to = probe.zeros(1, 1);
  const int64_t buffers = value("live_buffers");
  Buffer from = backend->allocate(sizeof(float));
  *reinterpret_cast<float*>(from.get()) = 3;
  add(*backend, {reinterpret_cast<float*>(from.get()), 1, 1}, to);
  from.reset();
  backend->finish();
  CHECK(*to.data == 3 && value("live_buffers") == buffers, *to.data);
}

TEST(host_may_be_destroyed_with_work_recorded) {
  {
    const auto backend = metal::make_backend();
    Probe probe(*backend);
    add(*backend, probe.rows(1, 1), probe.rows(1, 1));
  }
  check_nothing_is_alive();
}

TEST(host_refuses_memory_and_shapes_that_it_cannot_use) {
  const auto backend = metal::make_backend();
  Probe probe(*backend);
  const Rows rows = probe.rows(2, 4);
  std::array<float, 8> elsewhere = {};
  check_fails([&] { add(*backend, {elsewhere.data(), 2, 4}, rows); }, "not in a Metal buffer");
  check_fails([&] { add(*backend, rows, {rows.data, 3, 4}); }, "not in a Metal buffer");
  check_fails([&] { backend->kv_block_bytes({1, 1, 513}); }, "up to 512 values, not 513");
  Probe on_host(backend->host());
  const Matrix* foreign = on_host.weights({DType::kF32, 4, 4});
  check_fails([&] { backend->embed(*foreign, std::array{0, 1}, rows); }, "another kind of backend");
}

// The head of a 27B model over 256 rows, and attention over 32,000 positions. Neither is run.
TEST(host_splits_long_passes_into_short_command_buffers) {
  const Setting dry("dry", 1);
  const auto backend = metal::make_backend();
  Probe probe(*backend);
  const auto commands_for = [&](const std::function<void()>& operation) {
    const int64_t before = value("command_buffers");
    operation();
    backend->finish();
    return value("command_buffers") - before;
  };
  const auto head = backend->load_matrix({DType::kQ4, 150000, 5120}, 1, [](auto...) {});
  const std::array out = {Projection{head.get(), nullptr, probe.zeros(256, 150000)}};
  const Rows in = probe.zeros(256, 5120);
  const int64_t work = metal::Limits().work;
  CHECK(commands_for([&] { backend->project(in, out); }) > int64_t{256} * 150000 * 5120 / work, "");

  const KvShape shape = {1, 4, 256};
  const std::vector<std::byte*> blocks(504, probe.blocks(shape, 1)[0]);
  const Segment segment = {.blocks = blocks, .history = 32000, .count = 256};
  const Rotary rotary = {nullptr, 0, probe.zeros(256, 64)};
  const int64_t buffers = value("buffers");
  const auto attend = [&] { backend->attend({shape, 0, {&segment, 1}}, in, rotary, in); };
  CHECK(commands_for(attend) > int64_t{256} * 5120 * 2 * 32000 / work, "");
  CHECK(value("buffers") == buffers, "the scratch memory grew");
}

// The stand-in sleeps for at least these times, so both bounds hold however slow the machine is.
TEST(host_counts_only_a_wait_for_other_programs_as_queued) {
  const auto backend = metal::make_backend();
  const Setting late("eager", 0);
  const Setting busy("delay_ms", 30);
  const Setting slow("slow_ms", 400);
  const double started = steady_ms();
  check_adds(*backend);
  const double beside_the_gpu = steady_ms() - started - 400;
  CHECK(backend->queued_ms() >= 29 && backend->queued_ms() <= beside_the_gpu, backend->queued_ms());
}

TEST(host_offers_tiles_to_dense_models_and_any_count_to_experts) {
  const auto backend = metal::make_backend();
  CHECK((backend->row_counts(false).counts == std::vector{8, 16, 32}), "");
  CHECK(backend->row_counts(true).counts.size() == 32, "");
}

}  // namespace
}  // namespace kapitsa::testing
