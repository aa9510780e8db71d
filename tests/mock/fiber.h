// A stack of its own for each emulated thread, so that one can stop at a barrier while the others catch up.
#ifndef NIBBLE_MOCK_FIBER_H_
#define NIBBLE_MOCK_FIBER_H_

#include <ucontext.h>

#include <cstddef>
#include <memory>

namespace mock {
// Private, or copies of the library in one process would share these classes' statics.
namespace {

// For the compiler's own setjmp. swapcontext() makes a system call each time, so it only starts a fiber.
struct Context {
  void* words[5];
};

// Callers must assume that these change every register and all memory.
[[noreturn, gnu::noinline, gnu::noipa]] inline void jump_to(Context& to) { __builtin_longjmp(to.words, 1); }

[[gnu::noinline, gnu::noipa]] inline void switch_context(Context& from, Context& to) {
  if (__builtin_setjmp(from.words) == 0) jump_to(to);
}

class Fiber {
 public:
  Context context;

  // `body` must never return.
  explicit Fiber(void (*body)()) : body_(body), stack_(new char[kStackBytes]) {
    ucontext_t first, creator;
    getcontext(&first);
    first.uc_stack = {};
    first.uc_stack.ss_sp = stack_.get();
    first.uc_stack.ss_size = kStackBytes;
    first.uc_link = nullptr;
    makecontext(&first, enter, 0);
    newest_ = this;
    creator_ = &creator;
    swapcontext(&creator, &first);
  }

  // The next switch to `context` starts the body anew, wherever it had stopped.
  void rewind() { context = start_; }

 private:
  static constexpr size_t kStackBytes = 64 << 10;

  static void enter() {
    Fiber* volatile self = newest_;
    if (__builtin_setjmp(self->start_.words) == 0) setcontext(creator_);
    self->body_();
  }

  static inline Fiber* newest_;
  static inline ucontext_t* creator_;
  void (*body_)();
  std::unique_ptr<char[]> stack_;
  Context start_;
};

}  // namespace
}  // namespace mock

#endif  // NIBBLE_MOCK_FIBER_H_
