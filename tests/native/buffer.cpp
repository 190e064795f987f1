// Asks each operating system for pages.
#include "buffer.h"

#include <new>

#ifdef _WIN32
#include <windows.h>
#else
#include <sys/mman.h>
#include <unistd.h>
#endif

namespace attnmux::testing {

#ifdef _WIN32
Index page_bytes() { return 4096; }

char* map_between_guards(Index bytes) {
  void* const map = VirtualAlloc(nullptr, bytes + 2 * page_bytes(), MEM_RESERVE, PAGE_NOACCESS);
  if (!map) throw std::bad_alloc();
  char* const start = static_cast<char*>(map) + page_bytes();
  if (bytes && !VirtualAlloc(start, bytes, MEM_COMMIT, PAGE_READWRITE)) throw std::bad_alloc();
  return start;
}

void unmap_with_guards(char* start, Index) { VirtualFree(start - page_bytes(), 0, MEM_RELEASE); }
#else
Index page_bytes() { return sysconf(_SC_PAGESIZE); }

char* map_between_guards(Index bytes) {
  void* const map =
      mmap(nullptr, bytes + 2 * page_bytes(), PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0);
  if (map == MAP_FAILED) throw std::bad_alloc();
  char* const start = static_cast<char*>(map) + page_bytes();
  if (bytes && mprotect(start, bytes, PROT_READ | PROT_WRITE)) throw std::bad_alloc();
  return start;
}

void unmap_with_guards(char* start, Index bytes) {
  munmap(start - page_bytes(), bytes + 2 * page_bytes());
}
#endif

}  // namespace attnmux::testing
