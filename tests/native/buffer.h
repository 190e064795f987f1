// Memory that ends where an inaccessible page begins.
#pragma once

#include <algorithm>
#include <cstring>
#include <string>
#include <vector>

#include "poison.h"

namespace attnmux::testing {

// Unused storage. It is NaN in every dtype and format.
constexpr int kBlank = 0xff;

Index page_bytes();
// Whole pages, with an inaccessible one on either side.
char* map_between_guards(Index bytes);
void unmap_with_guards(char* start, Index bytes);

class Buffer {
 public:
  explicit Buffer(Index bytes)
      : bytes_(bytes), open_(round_up(bytes, page_bytes())), start_(map_between_guards(open_)) {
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
    unmap_with_guards(start_, open_);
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
  const Index bytes_, open_;
  char* const start_;
};

}  // namespace attnmux::testing
