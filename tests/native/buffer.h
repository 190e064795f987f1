// Memory that ends where an inaccessible page begins.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <vector>

#include "poison.h"

namespace attnmux::testing {

// Unused storage. It is NaN in every dtype and format.
constexpr int kBlank = 0xff;

class Buffer {
 public:
  explicit Buffer(Index bytes) : bytes_(bytes), open_(round_up(bytes, page_)) {
    void* const map = mmap(nullptr, open_ + 2 * page_, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0);
    start_ = static_cast<char*>(map) + page_;
    if (map == MAP_FAILED || (open_ && mprotect(start_, open_, PROT_READ | PROT_WRITE))) {
      throw std::bad_alloc();
    }
    std::memset(start_, kBlank, open_);
    poison(start_, open_ - bytes_);
  }
  template <class T>
  explicit Buffer(const std::vector<T>& items) : Buffer(Index(items.size() * sizeof(T))) {
    std::copy(items.begin(), items.end(), as<T>());
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() {
    unpoison(start_, open_);
    munmap(start_ - page_, open_ + 2 * page_);
  }

  char* data() const { return start_ + open_ - bytes_; }
  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(data());
  }
  std::string contents() const { return {data(), std::size_t(bytes_)}; }
  bool blank() const { return contents() == std::string(bytes_, char(kBlank)); }
  void erase() { std::memset(data(), kBlank, bytes_); }

 private:
  const Index page_ = sysconf(_SC_PAGESIZE), bytes_, open_;
  char* start_;
};

}  // namespace attnmux::testing
