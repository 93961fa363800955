// Which paths this CPU can run. Python asks the portable library, which runs anywhere.
#include <string_view>

#include "runtime.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#if defined(__x86_64__)
namespace {

// CPUID's leaf of extended features, for those that older compilers have no name for.
struct Features {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  explicit Features(unsigned subleaf) { __get_cpuid_count(7, subleaf, &eax, &ebx, &ecx, &edx); }
};

bool has_amx() {
  constexpr unsigned kBfloats = 1 << 22, kTiles = 1 << 24, kBytes = 1 << 25;
  constexpr unsigned kAll = kBfloats | kTiles | kBytes, kAvx512Bfloats = 1 << 5;
  return (Features(0).edx & kAll) == kAll && Features(1).eax & kAvx512Bfloats;
}

// The system must save the tiles with a thread's state. Linux does so only for a process that has
// asked, and it may refuse. Its leave holds for every thread, and for a forked child.
bool is_granted_tiles() {
#if defined(__linux__)
  constexpr long kRequestPermission = 0x1023, kTileConfig = 17, kTileData = 18;
  unsigned saved, unused;
  asm volatile("xgetbv" : "=a"(saved), "=d"(unused) : "c"(0));
  return saved >> kTileConfig & saved >> kTileData & 1 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

}  // namespace
#endif

EXPORT bool cpu_runs(const char* name) {
  const std::string_view path = name;
#if defined(__x86_64__)
  constexpr unsigned kAvxVnni = 1 << 4;
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512vnni") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512dq");
  if (path == "avx2") return avx2;
  if (path == "avx_vnni") return avx2 && Features(1).eax & kAvxVnni;
  if (path == "avx512_vnni") return avx512;
  if (path == "amx") return avx512 && has_amx() && is_granted_tiles();
#elif defined(__aarch64__) && defined(__linux__)
  if (path == "sdot") return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__aarch64__) && defined(__APPLE__)
  if (path == "sdot") return true;
#endif
  return path == "portable";
}
