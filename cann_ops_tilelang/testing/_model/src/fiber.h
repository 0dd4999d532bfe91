// A function that can stop in the middle: a scalar unit that waits, or a thread at a barrier.
#pragma once

#include <ucontext.h>

#include <exception>
#include <functional>
#include <memory>

namespace model {

class Fiber {
 public:
  explicit Fiber(std::function<void()> body) : body_(std::move(body)) {
    getcontext(&inside_);
    inside_.uc_stack = {.ss_sp = stack_.get(), .ss_flags = 0, .ss_size = kStackBytes};
    inside_.uc_link = &outside_;
    makecontext(&inside_, enter, 0);
  }

  bool done() const { return done_; }

  // Runs until the body yields or ends, and throws what it throws.
  void resume() {
    current_ = this;
    swapcontext(&outside_, &inside_);
    if (error_) std::rethrow_exception(error_);
  }

  static void yield() { swapcontext(&current_->inside_, &current_->outside_); }

 private:
  static constexpr size_t kStackBytes = 96 << 10;  // the chip allows 32 KB; unwinding needs more

  static void enter() {
    Fiber* fiber = current_;
    try {
      fiber->body_();
    } catch (...) {
      fiber->error_ = std::current_exception();
    }
    fiber->done_ = true;
  }

  static inline Fiber* current_;
  std::function<void()> body_;
  std::unique_ptr<char[]> stack_{new char[kStackBytes]};
  ucontext_t inside_, outside_;
  std::exception_ptr error_;
  bool done_ = false;
};

}  // namespace model
