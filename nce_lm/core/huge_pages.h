// An allocator for large tables that are read at random.
#pragma once

#include <sys/mman.h>

#include <new>

#include "common.h"

namespace NCE_ISA {

// It asks Linux to back a large array with huge pages. With ordinary pages, most reads of such a
// table would also miss the TLB, and filling it would take hundreds of page faults a megabyte.
template <class T> struct HugePageAllocator {
  using value_type = T;
  static constexpr size_t HUGE_PAGE_BYTES = 2 << 20;

  static bool is_large(size_t count) { return count * sizeof(T) >= HUGE_PAGE_BYTES; }
  static std::align_val_t alignment(size_t count) {
    return std::align_val_t{is_large(count) ? HUGE_PAGE_BYTES : CACHE_LINE_BYTES};
  }

  T* allocate(size_t count) {
    void* memory = operator new(count * sizeof(T), alignment(count));
#ifdef MADV_HUGEPAGE
    if (is_large(count)) {
      madvise(memory, count * sizeof(T), MADV_HUGEPAGE);  // It is only advice, so it may fail.
    }
#endif
    return static_cast<T*>(memory);
  }
  void deallocate(T* memory, size_t count) { operator delete(memory, alignment(count)); }
  bool operator==(const HugePageAllocator&) const = default;
};

template <class T> using HugePageVector = vector<T, HugePageAllocator<T>>;

}  // namespace NCE_ISA
