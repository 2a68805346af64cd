#include "engine/engine.h"

#include <pybind11/functional.h>
#include <pybind11/numpy.h>

#include <optional>
#include <vector>

#include "api/engine_builder.h"
#include "bindings/bindings.h"
#include "engine/scorer.h"

namespace kapitsa::bindings {
namespace {

void bind_request(py::module_& module) {
  py::class_<Sampling>(module, "Sampling")
      .def_readwrite("temperature", &Sampling::temperature)
      .def_readwrite("top_k", &Sampling::top_k)
      .def_readwrite("top_p", &Sampling::top_p)
      .def_readwrite("min_p", &Sampling::min_p)
      .def_readwrite("seed", &Sampling::seed)
      .def_readwrite("repetition_penalty", &Sampling::repetition_penalty)
      .def_readwrite("presence_penalty", &Sampling::presence_penalty)
      .def_readwrite("frequency_penalty", &Sampling::frequency_penalty)
      .def_readwrite("ratio_rule", &Sampling::ratio_rule)
      .def_readwrite("logit_bias", &Sampling::logit_bias);
  const py::classh<Constraint> constraint(module, "Constraint");
  module.def("python_constraint", make_python_constraint);
  py::class_<Request>(module, "Request")
      .def(py::init())
      .def_readwrite("prompt", &Request::prompt)
      .def_readwrite("boundaries", &Request::boundaries)
      .def_readwrite("constraint", &Request::constraint)
      .def_readonly("sampling", &Request::sampling)
      .def_readwrite("max_tokens", &Request::max_tokens)
      .def_readwrite("end_tokens", &Request::end_tokens)
      .def_readwrite("stop", &Request::stop)
      .def_readwrite("special_stops", &Request::special_stops)
      .def_readwrite("trim_first_space", &Request::trim_first_space)
      .def_readwrite("logprobs", &Request::logprobs)
      .def_readwrite("speculate", &Request::speculate)
      .def_readwrite("rows", &Request::rows)
      .def_readwrite("chain", &Request::chain)
      .def_readwrite("trace", &Request::trace)
      .def_readwrite("stop_token_ids", &Request::stop_token_ids)
      .def_readwrite("min_tokens", &Request::min_tokens)
      .def_readwrite("prediction", &Request::prediction)
      .def_readwrite("draft_prompts", &Request::draft_prompts)
      .def_readwrite("cache_salt", &Request::cache_salt)
      .def_readwrite("cache_prompt", &Request::cache_prompt)
      .def("check", &Request::check);
}

std::optional<std::string_view> finish_reason(const Output& output) {
  if (output.finish == Finish::kNotYet) return std::nullopt;
  return output.finish == Finish::kStop ? "stop" : "length";
}

void bind_output(py::module_& module) {
  py::class_<TokenLogprob>(module, "TokenLogprob")
      .def_readonly("logprob", &TokenLogprob::logprob)
      .def_readonly("top", &TokenLogprob::top);
  py::class_<RoundTrace>(module, "RoundTrace")
      .def_readonly("tree", &RoundTrace::tree)
      .def_readonly("draft_probabilities", &RoundTrace::draft_probabilities)
      .def_property_readonly("path",
                             [](const RoundTrace& round) {
                               return std::vector(round.path.row,
                                                  round.path.row + round.path.length);
                             })
      .def_readonly("calibrated", &RoundTrace::calibrated)
      .def_readonly("proposers", &RoundTrace::proposers)
      .def_readonly("sizes", &RoundTrace::sizes)
      .def_readonly("ms", &RoundTrace::ms);
  py::class_<TreeOption>(module, "TreeOption")
      .def_readonly("rows", &TreeOption::rows)
      .def_readonly("expected", &TreeOption::expected)
      .def_readonly("cost_ms", &TreeOption::cost_ms);
  py::class_<Progress>(module, "Progress")
      .def_readonly("cached", &Progress::cached)
      .def_readonly("tested", &Progress::tested)
      .def_readonly("right", &Progress::right)
      .def_readonly("rounds", &Progress::rounds)
      .def_readonly("drafted", &Progress::drafted)
      .def_readonly("accepted", &Progress::accepted)
      .def_readonly("prediction_accepted", &Progress::prediction_accepted)
      .def_readonly("prediction_rejected", &Progress::prediction_rejected)
      .def_readonly("prefill_ms", &Progress::prefill_ms)
      .def_readonly("draft_ms", &Progress::draft_ms)
      .def_readonly("verify_ms", &Progress::verify_ms)
      .def_readonly("first_token_ms", &Progress::first_token_ms)
      .def_readonly("last_token_ms", &Progress::last_token_ms);
  py::class_<Output>(module, "Output")
      .def_readonly("tokens", &Output::tokens)
      .def_property_readonly("text", [](const Output& output) { return py::bytes(output.text); })
      .def_readonly("logprobs", &Output::logprobs)
      .def_readonly("rounds", &Output::rounds)
      .def_property_readonly("finish_reason", finish_reason)
      .def_readonly("stop", &Output::stop)
      .def_readonly("progress", &Output::progress);
}

template <typename Pass>
py::array_t<float> run_pass(const Pass& pass) {
  Rows rows = {};
  {
    const WithoutGil released;
    rows = pass().rows;
  }
  return py::array_t<float>({rows.count, rows.width}, rows.data);
}

void bind_scorer(py::module_& module) {
  py::class_<Scorer>(module, "Scorer")
      .def(py::init<std::shared_ptr<const Model>, std::shared_ptr<Backend>, int>(),
           py::arg("model"), py::arg("backend"), py::arg("length") = 0)
      .def("chunk_size", &Scorer::chunk_size)
      .def("read", [](Scorer& scorer, const std::vector<Token>& tokens,
                      int wanted) { return run_pass([&] { return scorer.read(tokens, wanted); }); })
      .def(
          "score",
          [](Scorer& scorer, const std::vector<Token>& tokens, int alternatives) {
            return scorer.score(tokens, alternatives);
          },
          ReleaseGil())
      .def("branch",
           [](Scorer& scorer, const KfTree& tree) {
             return run_pass([&] { return scorer.branch(tree); });
           })
      .def("commit", &Scorer::commit)
      .def("snapshot", [](Scorer& scorer) { return py::bytes(scorer.snapshot()); });
}

void bind_builder(py::module_& module) {
  using api::EngineBuilder;
  py::class_<EngineBuilder>(module, "EngineBuilder")
      .def(py::init([](const NativeFile& file, std::shared_ptr<Backend> backend, int64_t memory) {
        const WithoutGil released;
        return EngineBuilder(file, std::move(backend), memory, signal_poller());
      }))
      .def_property_readonly("model", &EngineBuilder::model)
      .def_property_readonly("backend", &EngineBuilder::backend)
      .def_property_readonly("bytes_per_token", &EngineBuilder::bytes_per_token)
      .def(
          "choose_kv",
          [](EngineBuilder& builder, const std::string& name) {
            builder.choose_kv(name, signal_poller());
          },
          ReleaseGil())
      .def(
          "kv_loss", [](const EngineBuilder& builder) { return builder.kv_loss(signal_poller()); },
          ReleaseGil())
      .def_property_readonly("kv", &EngineBuilder::kv)
      .def("add_context_drafter", &EngineBuilder::add_context_drafter)
      .def(
          "add_mtp_head",
          [](EngineBuilder& builder, const NativeFile& file, bool exact) {
            builder.add_mtp_head(file, exact, signal_poller());
          },
          ReleaseGil())
      .def(
          "add_drafter",
          [](EngineBuilder& builder, const NativeFile& file, bool exact) {
            return builder.add_drafter(file, exact, signal_poller());
          },
          ReleaseGil())
      .def(
          "add_python_drafter",
          [](EngineBuilder& builder, py::object open_session) {
            const int vocabulary = builder.model()->spec.vocabulary;
            builder.add_stateless_drafter(make_python_drafter(std::move(open_session), vocabulary));
          })
      .def("build", [](const EngineBuilder& builder, std::optional<int> context,
                       size_t cache_bytes) { return builder.build(context, cache_bytes); })
      .def("build", &EngineBuilder::build);
}

}  // namespace

void bind_engine(py::module_& module) {
  bind_request(module);
  bind_output(module);
  bind_scorer(module);
  bind_builder(module);

  py::class_<Engine>(module, "Engine")
      .def("add", &Engine::add)
      .def("step", &Engine::step, ReleaseGil())
      .def("ready", &Engine::ready)
      .def("failed", &Engine::failed)
      .def("pending",  // how many tokens `take` would give, and whether they are the last
           [](Engine& engine, Engine::Id id) {
             const Output& output = engine.scheduler().sequences().at(id).output;
             return py::make_tuple(output.tokens.size(), output.finish != Finish::kNotYet);
           })
      .def("prefilled",
           [](Engine& engine, Engine::Id id) {
             const Sequence& sequence = engine.scheduler().sequences().at(id);
             const Progress& progress = sequence.output.progress;
             return py::make_tuple(sequence.cache.length(), progress.cached, progress.prefill_ms);
           })
      .def_property_readonly("context", &Engine::context)
      .def_property(
          "memory_limit", [](Engine& engine) { return engine.scheduler().memory_limit(); },
          [](Engine& engine, int64_t bytes) { engine.scheduler().set_memory_limit(bytes); })
      .def_property_readonly(
          "cache_bytes", [](Engine& engine) { return engine.scheduler().prefix_cache().bytes(); })
      .def("set_cache_entries",
           [](Engine& engine, size_t most) { engine.scheduler().set_cache_entries(most); })
      .def("set_cache_capacity",
           [](Engine& engine, size_t bytes) { engine.scheduler().set_cache_capacity(bytes); })
      .def("use_disk",
           [](Engine& engine, const std::string& folder, std::string identity, int64_t bytes) {
             engine.scheduler().use_disk({folder, std::move(identity), bytes});
           })
      .def("take", &Engine::take)
      .def("cancel", &Engine::cancel)
      .def("busy", &Engine::busy)
      .def_property_readonly("budget", &Engine::budget)
      .def_property_readonly("kv_blocks_in_use", &Engine::kv_blocks_in_use);
}

}  // namespace kapitsa::bindings
