#include "libraries.h"

#include <dlfcn.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <iterator>
#include <utility>

namespace emulation {
namespace {

constexpr size_t kMostThreadgroupBytes = 32 << 10;

struct Library : Object {
  Library(const Kernel* table, std::string chosen) : kernels(table), variant(std::move(chosen)) {}
  Object* function(String* name) const {
    for (const Kernel* kernel = kernels; kernel->name != nullptr; ++kernel) {
      if (name->text == kernel->name && name->text.find(variant) != std::string::npos)
        return new Pipeline(*kernel);
    }
    return nullptr;
  }
  Method find(std::string_view selector) const override {
    static const Methods methods = {{"newFunctionWithName:", method<&Library::function>()}};
    return find_in(methods, selector);
  }
  const Kernel* kernels;
  std::string variant;
};

// The folder caches libraries by their source, and has a program `compile` that makes one.
const Kernel* compile(const std::string& source, std::string& log) {
  const char* folder = std::getenv("KAPITSA_EMULATION_SHADERS");
  check(folder != nullptr, "KAPITSA_EMULATION_SHADERS is not set");
  std::string stem = std::string(folder) + "/" + std::to_string(std::hash<std::string>()(source));
  if (::access((stem + ".so").c_str(), F_OK) != 0) {
    std::ofstream(stem + ".metal") << source;
    std::string program = std::string(folder) + "/compile";
    char* const arguments[] = {program.data(), stem.data(), nullptr};
    pid_t child = 0;
    check(::posix_spawn(&child, program.c_str(), nullptr, nullptr, arguments, environ) == 0,
          "the shader compiler cannot be started");
    ::waitpid(child, nullptr, 0);
  }
  if (void* library = ::dlopen((stem + ".so").c_str(), RTLD_NOW)) {
    return static_cast<const Kernel*>(::dlsym(library, "emulated_kernels"));
  }
  std::ifstream file(stem + ".log");
  log = std::string(std::istreambuf_iterator<char>(file), {}) + ::dlerror();
  return nullptr;
}

}  // namespace

struct CompileOptions : Object {
  void set_version(MTLLanguageVersion chosen) { version = chosen; }
  void set_fast(bool fast) { fast_math = fast_functions = fast; }
  void set_mode(MTLMathMode mode) { fast_math = mode != MTLMathModeSafe; }
  void set_functions(MTLMathFloatingPointFunctions functions) {
    fast_functions = functions != MTLMathFloatingPointFunctionsPrecise;
  }
  Method find(std::string_view selector) const override {
    static const Methods methods = {
        {"setLanguageVersion:", method<&CompileOptions::set_version>()},
        {"setFastMathEnabled:", method<&CompileOptions::set_fast>()},
        {"setMathMode:", method<&CompileOptions::set_mode>()},
        {"setMathFloatingPointFunctions:", method<&CompileOptions::set_functions>()}};
    if (value("old_system") != 0 && selector.starts_with("setMath")) return nullptr;
    return find_in(methods, selector);
  }
  NSUInteger version = 0;
  bool fast_math = true;
  bool fast_functions = true;
};

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): the lambda is not called here
EMULATED_CLASS(MTLCompileOptions, "new", []() -> Object* { return new CompileOptions; })

Method Pipeline::find(std::string_view selector) const {
  static const Methods methods = {
      {"threadExecutionWidth", method<&Pipeline::width>()},
      {"maxTotalThreadsPerThreadgroup", method<&Pipeline::most_threads>()}};
  return find_in(methods, selector);
}

Object* new_library(const std::string& source, const CompileOptions* options, Object** error) {
  check(options != nullptr && options->version == MTLLanguageVersion3_1, "no language version");
  check(!options->fast_math && !options->fast_functions, "fast math is on");
  const char* damage = fails_now("failing_library") ? "\nan injected mistake\n" : "";
  std::string log;
  // The first line chooses a variant. Without inlining, all of them compile as fast as a few, so
  // the file is compiled whole and the others are hidden.
  const std::string only = source.substr(0, source.find('\n'));
  const size_t start = only.find('(') + 1;
  const std::string variant = start > 0 ? only.substr(start, only.find(',') - start) : "";
  ++value(("compiled " + variant).c_str());
  const Kernel* kernels = compile(source.substr(only.size() + 1) + damage, log);
  if (kernels != nullptr) return new Library(kernels, variant);
  *error = make_error(log);
  return nullptr;
}

Object* new_pipeline(const Kernel& kernel, Object** error) {
  if (kernel.threadgroup_bytes > kMostThreadgroupBytes || fails_now("failing_pipeline") ||
      value(("broken_" + std::string(kernel.name)).c_str()) != 0) {
    *error = make_error("Threadgroup memory size exceeds the maximum");
    return nullptr;
  }
  ++value("pipelines");
  return new Pipeline(kernel);
}

}  // namespace emulation
