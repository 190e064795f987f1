// The loads that are the same in every instruction set whose vectors have four lanes.
#pragma once

namespace attnmux::ATTNMUX_ISA {

// Loads kCount bytes, and repeats them across the vector.
template <int kCount>
inline Bits repeated(const void* from) {
  std::uint32_t words[kCount / 4];
  std::memcpy(words, from, kCount);
  return Bits{words[0], words[4 % kCount / 4], words[8 % kCount / 4], words[12 % kCount / 4]};
}

// Each lane picks one of the four words before `end`. The last four lanes must pick the last word.
inline Bits pick_before(const char* end, Bits) { return repeated<4>(end - 4); }

}  // namespace attnmux::ATTNMUX_ISA
