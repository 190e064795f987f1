// Asks the CPU what it is, and which builds of the kernels it can run.
#include "instruction_sets.h"

#if defined(ATTNMUX_X86)
#include <cpuid.h>
#elif defined(ATTNMUX_AARCH64) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(ATTNMUX_AARCH64) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace attnmux {

// clang-format off
namespace generic { extern const Kernels kernels; }
namespace neon { extern const Kernels kernels; }
namespace neonbf16 { extern const Kernels kernels; }
namespace avx2 { extern const Kernels kernels; }
namespace avx512 { extern const Kernels kernels; }
namespace avx512bf16 { extern const Kernels kernels; }
// clang-format on

namespace {

#ifdef ATTNMUX_X86
#ifdef ATTNMUX_EMULATE_AVX512
constexpr bool kEmulated = true;
#else
constexpr bool kEmulated = false;
#endif

struct Leaf {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;

  explicit Leaf(unsigned leaf, unsigned part = 0) {
    __get_cpuid_count(leaf, part, &eax, &ebx, &ecx, &edx);
  }
};

bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

// The compiler's builtin for this needs a runtime library, which Clang lacks on Windows.
void add_x86(std::vector<InstructionSet>& sets) {
  if (!has_all(Leaf(1).ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return;
  constexpr unsigned kYmm = 0x06, kZmm = 0xe6;
  unsigned saved;  // The registers that the operating system saves.
  asm volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
  const Leaf flags(7);
  if (!has_all(saved, kYmm) || !has_all(flags.ebx, bit_AVX2)) return;
  const bool has_avx512 =
      has_all(saved, kZmm) &&
      has_all(flags.ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
  const bool has_bf16 = has_avx512 && has_all(flags.ecx, bit_AVX512VNNI | bit_AVX512VBMI) &&
                        has_all(Leaf(7, 1).eax, bit_AVX512BF16);
  if (has_bf16 || kEmulated) sets.push_back({"avx512bf16", &avx512bf16::kernels});
  if (has_avx512 || kEmulated) sets.push_back({"avx512", &avx512::kernels});
  sets.push_back({"avx2", &avx2::kernels});
}
#endif

#ifdef ATTNMUX_AARCH64
bool has_bfdot() {
#if defined(__APPLE__)
  int has = 0;
  std::size_t size = sizeof has;
  return sysctlbyname("hw.optional.arm.FEAT_BF16", &has, &size, nullptr, 0) == 0 && has;
#elif defined(__linux__)
  constexpr unsigned long kBf16 = 1 << 14;  // This is HWCAP2_BF16, which older headers lack.
  return getauxval(AT_HWCAP2) & kBf16;
#else
  return false;
#endif
}
#endif

std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> sets;
#ifdef ATTNMUX_X86
  add_x86(sets);
#endif
#ifdef ATTNMUX_AARCH64
  if (has_bfdot()) sets.push_back({"neonbf16", &neonbf16::kernels});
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
#ifdef ATTNMUX_X86
  if (kEmulated)
    return {true, false, kZen5Family};  // This gets Zen 5's way of prefetching tested too.
  const unsigned vendor = Leaf(0).ebx, version = Leaf(1).eax;
  cpu = {vendor == signature_AMD_ebx, vendor == signature_INTEL_ebx,
         (version >> 8 & 0xf) + (version >> 20 & 0xff)};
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
