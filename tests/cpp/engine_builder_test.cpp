// What Python and C++ hosts both get from the memory that they may use.
#include "api/engine_builder.h"

#include "backend/cpu/cpu_backend.h"
#include "random_model.h"

namespace kapitsa::testing {
namespace {

TEST(an_engine_gets_three_quarters_of_what_the_weights_leave) {
  const RandomModelFile model({{DType::kF32}});
  const NativeFile file(model.path());
  const auto backend = cpu::make_backend(1, "portable");
  const int64_t weights = api::EngineBuilder(file, backend, 1 << 30).model()->weight_bytes;
  const auto engine = api::EngineBuilder(file, backend, weights + 400'000).build({}, 0);
  CHECK(engine->scheduler().memory_limit() == 300'000, engine->scheduler().memory_limit());
}

}  // namespace
}  // namespace kapitsa::testing
