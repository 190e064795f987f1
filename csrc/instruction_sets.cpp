// Asks the CPU what it is, and which builds of the kernels it can run.
#include "instruction_sets.h"

#ifdef ATTNMUX_X86
#include <cpuid.h>
#endif

namespace attnmux {

// clang-format off
namespace generic { extern const Kernels kernels; }
namespace neon { extern const Kernels kernels; }
namespace avx2 { extern const Kernels kernels; }
namespace avx512 { extern const Kernels kernels; }
namespace avx512bf16 { extern const Kernels kernels; }
// clang-format on

namespace {

std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> sets;
#ifdef ATTNMUX_X86
  // The builtin also asks whether the operating system saves the wide registers.
  unsigned eax, ebx, ecx, edx;
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                        __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
#ifdef ATTNMUX_EMULATE_AVX512
  const bool has_avx512 = has_avx2, has_bf16 = has_avx2;
#else
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") &&
                          __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool has_bf16 = has_avx512 && __builtin_cpu_supports("avx512bf16") &&
                        __builtin_cpu_supports("avx512vnni") &&
                        __builtin_cpu_supports("avx512vbmi");
#endif
  if (has_bf16) sets.push_back({"avx512bf16", &avx512bf16::kernels});
  if (has_avx512) sets.push_back({"avx512", &avx512::kernels});
  if (has_avx2) sets.push_back({"avx2", &avx2::kernels});
#endif
#ifdef ATTNMUX_AARCH64
  sets.push_back({"neon", &neon::kernels});  // Every such CPU has it.
#endif
  sets.push_back({"generic", &generic::kernels});
  return sets;
}

constexpr unsigned kZen5Family = 0x1a;

struct Cpu {
  bool is_amd = false, is_intel = false;
  unsigned family = 0;
};

Cpu identify() {
  Cpu cpu;
#if defined(ATTNMUX_EMULATE_AVX512)
  cpu.is_amd = true;
  cpu.family = kZen5Family;  // This gets Zen 5's way of prefetching tested too.
#elif defined(ATTNMUX_X86)
  unsigned eax, ebx, ecx, edx;
  if (!__get_cpuid(0, &eax, &ebx, &ecx, &edx)) return cpu;
  cpu.is_amd = ebx == signature_AMD_ebx;
  cpu.is_intel = ebx == signature_INTEL_ebx;
  if (__get_cpuid(1, &eax, &ebx, &ecx, &edx)) cpu.family = (eax >> 8 & 0xf) + (eax >> 20 & 0xff);
#endif
  return cpu;
}

const Cpu this_cpu = identify();

}  // namespace

const bool is_zen5_or_later = this_cpu.is_amd && this_cpu.family >= kZen5Family;
const bool is_intel = this_cpu.is_intel;

const std::vector<InstructionSet>& instruction_sets() {
  static const std::vector<InstructionSet> sets = detect();
  return sets;
}

}  // namespace attnmux
