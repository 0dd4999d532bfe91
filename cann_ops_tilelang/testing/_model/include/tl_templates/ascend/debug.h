// Stands in for TileLang's header of this name. Printing is not modelled.
#pragma once

#include "model/kernel.h"

inline void device_assert_with_msg(bool condition, const char* message) {
  if (!condition) model::fault("assertion failed: %s", message);
}

inline void device_assert(bool condition) { device_assert_with_msg(condition, "T.device_assert"); }
