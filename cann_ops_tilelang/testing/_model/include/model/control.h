// The CTRL register, as far as it decides saturation.
//
// `asc_init` makes one bit decide for every instruction, whatever the instruction asks for, and
// leaves that bit as the last kernel on the core left it. Seeds alternate between its values.
#pragma once

#include "model/kernel.h"

namespace model {

struct Control {
  static constexpr uint64_t kFloatsOverflow = 1ull << 48;
  static constexpr uint64_t kFp8KeepsNan = 1ull << 50;
  static constexpr uint64_t kOverrides = 1ull << 60;

  uint64_t bits;

  static Control inherited(bool saturates) {
    return {kOverrides | (saturates ? 0 : kFloatsOverflow)};
  }

  // Saturation takes an overflow to the largest finite value, and NaN to 0.
  template <class T>
  T narrow(float value, bool asks_to_saturate = false) const {
    const bool saturates = bits & kOverrides ? !(bits & kFloatsOverflow) : asks_to_saturate;
    const bool keeps_nan = sizeof(T) == 1 && bits & kFp8KeepsNan;
    return T(value, saturates && !(keeps_nan && value != value));
  }
};

Control& control();
extern Control vector_control;  // as it was when the running vector function was issued

}  // namespace model

inline uint64_t asc_get_ctrl() { return model::control().bits; }

inline void asc_set_ctrl(uint64_t bits) {
  using model::Control;
  if (bits & ~(Control::kFloatsOverflow | Control::kFp8KeepsNan | Control::kOverrides)) {
    model::fault("unknown intrinsic: the model has only bits 48, 50 and 60 of CTRL");
  }
  model::control().bits = bits;
}

inline void asc_init() {
  using model::Control;
  asc_set_ctrl((asc_get_ctrl() & Control::kFloatsOverflow) | Control::kOverrides);
}
