// Which paths this CPU can run. Python asks the portable library, which runs anywhere.
#include <string_view>

#include "runtime.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

EXPORT bool cpu_runs(const char* name) {
  const std::string_view path = name;
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  unsigned features = 0, unused;
  __get_cpuid_count(7, 1, &features, &unused, &unused, &unused);
  if (path == "avx2") return avx2;
  if (path == "avx_vnni") return avx2 && features >> 4 & 1;
  if (path == "avx512_vnni") {
    return avx2 && __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq");
  }
#elif defined(__aarch64__) && defined(__linux__)
  if (path == "sdot") return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__aarch64__) && defined(__APPLE__)
  if (path == "sdot") return true;
#endif
  return path == "portable";
}
