// The part of CANN's SIMT API that the model knows.
#pragma once

#include "model/simt.h"
