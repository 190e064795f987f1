// Carves a thread's scratch memory into arrays. With a null base it only measures.
#pragma once

#include "../tensors.h"

namespace attnmux::ATTNMUX_ISA {

class Scratch {
 public:
  explicit Scratch(char* base) : base_(base) {}

  template <class T>
  T* take(Index count) {
    T* const array = base_ ? reinterpret_cast<T*>(base_ + used_) : nullptr;
    used_ += round_up(count * Index(sizeof(T)), kCacheLine);
    return array;
  }
  Index used() const { return used_; }

 private:
  char* base_;
  Index used_ = 0;
};

}  // namespace attnmux::ATTNMUX_ISA
