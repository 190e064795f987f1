// Carves a thread's scratch memory into arrays. With a null base it only measures their size.
#pragma once

#include "../poison.h"

namespace attnmux::ATTNMUX_ISA {

class Scratch {
 public:
  explicit Scratch(char* base) : base_(base) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() {
    if (base_) poison(base_, used_);
  }

  template <class T>
  T* take(Index count) {
    const Index bytes = count * Index(sizeof(T));
    T* const array = base_ ? reinterpret_cast<T*>(base_ + used_) : nullptr;
    if (base_) unpoison(array, bytes);
    used_ += round_up(bytes, kCacheLine) + kPoisonedGap;
    return array;
  }
  Index used() const { return used_; }

 private:
  char* base_;
  Index used_ = 0;
};

}  // namespace attnmux::ATTNMUX_ISA
