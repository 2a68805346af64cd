#include "backend/cpu/isa.h"

#if defined(KAPITSA_X86)
#include <cpuid.h>
#elif defined(KAPITSA_ARM) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#elif defined(KAPITSA_ARM) && defined(__APPLE__)
#include <sys/sysctl.h>
#endif

#include <algorithm>
#include <array>
#include <limits>
#include <string>

#include "base/check.h"

namespace kapitsa::cpu {

#define KAPITSA_DECLARE_ISA(name) \
  namespace name {                \
  extern const Kernels kKernels;  \
  }

KAPITSA_DECLARE_ISA(portable)
KAPITSA_DECLARE_ISA(avx2)
KAPITSA_DECLARE_ISA(avxvnni)
KAPITSA_DECLARE_ISA(avx512bw)
KAPITSA_DECLARE_ISA(avx512)
KAPITSA_DECLARE_ISA(neon)
KAPITSA_DECLARE_ISA(i8mm)

namespace {

#if defined(KAPITSA_X86)
// __builtin_cpu_supports also checks that the system saves the wide registers.
bool has_avx2() {
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
  return f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

[[maybe_unused]] bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512vl");
}

// Older compilers have no name for it in __builtin_cpu_supports.
[[maybe_unused]] bool has_avxvnni() {
  unsigned eax = 0;
  unsigned unused = 0;
  return has_avx2() && __get_cpuid_count(7, 1, &eax, &unused, &unused, &unused) != 0 &&
         (eax & bit_AVXVNNI) != 0;
}
#elif defined(KAPITSA_ARM)
bool has_dot_products() {
#if defined(__linux__)
  return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#elif defined(__APPLE__)
  return true;  // every Apple silicon Mac
#else
  return false;
#endif
}

bool has_i8mm() {
#if defined(__linux__)
  return has_dot_products() && (getauxval(AT_HWCAP2) & HWCAP2_I8MM) != 0;
#elif defined(__APPLE__)
  int present = 0;
  size_t size = sizeof present;
  return sysctlbyname("hw.optional.arm.FEAT_I8MM", &present, &size, nullptr, 0) == 0 &&
         present != 0;
#else
  return false;
#endif
}

// Both give the same bits. Apple's cores are reported to differ in which is faster.
bool prefers_neon() {
#if defined(__APPLE__)
  static const bool faster = clearly_faster(neon::kKernels, i8mm::kKernels, steady_ms);
  return faster;
#else
  return false;
#endif
}
#endif

}  // namespace

bool clearly_faster(const Kernels& first, const Kernels& second, const Clock& clock) {
  constexpr MatrixShape kShape = {DType::kQ4, kPanel, 4096};
  struct alignas(64) Line {
    std::array<std::byte, 64> bytes;
  };
  const std::vector<Line> panel(2 * kShape.bytes() / sizeof(Line));  // with room to prefetch
  const std::vector<ActivationGroup> groups(kBandRows * kShape.groups());
  std::array<float, size_t{kBandRows} * kPanel> out = {};
  const PanelProduct product = {.panel = panel[0].bytes.data(),
                                .type = kShape.type,
                                .format = format_of(kShape.type),
                                .in = {nullptr, kBandRows, kShape.cols},
                                .quantized = groups.data(),
                                .outputs = kPanel,
                                .out = out.data(),
                                .out_stride = kPanel};
  // They take turns, so that a core which is still speeding up favours neither.
  std::array<double, 2> best = {};
  best.fill(std::numeric_limits<double>::infinity());
  for (int turn = 0; turn < 100; ++turn) {
    const double started = clock();
    (turn % 2 == 0 ? first : second).quantized_product(product);
    best[turn % 2] = std::min(best[turn % 2], clock() - started);
  }
  return best[0] < 0.95 * best[1];
}

std::vector<Isa> available_isas() {
  std::vector<Isa> isas;
#if defined(KAPITSA_X86)
#if !defined(KAPITSA_SANITIZE)
  if (has_avx512() && __builtin_cpu_supports("avx512vnni"))
    isas.push_back({"avx512", &avx512::kKernels});
  if (has_avx512()) isas.push_back({"avx512bw", &avx512bw::kKernels});
  if (has_avxvnni()) isas.push_back({"avxvnni", &avxvnni::kKernels});
#endif
  if (has_avx2()) isas.push_back({"avx2", &avx2::kKernels});
#elif defined(KAPITSA_ARM)
  if (has_i8mm()) isas.push_back({"i8mm", &i8mm::kKernels});
  if (has_dot_products()) isas.push_back({"neon", &neon::kKernels});
  if (isas.size() == 2 && prefers_neon()) std::swap(isas[0], isas[1]);
#endif
  isas.push_back({"portable", &portable::kKernels});
  return isas;
}

Isa find_isa(std::string_view name) {
  std::string names;
  for (const Isa& isa : available_isas()) {
    if (name.empty() || isa.name == name) return isa;
    names.append(names.empty() ? "" : ", ").append(isa.name);
  }
  fail("the instruction set '", name, "' is not available on this machine, which has: ", names);
}

}  // namespace kapitsa::cpu
