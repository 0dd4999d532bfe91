// Our own declarations of the part of CANN's C API that the kernels use, with the address spaces,
// element types and integer widths that the vendor's manual gives for dav-3510.
//
// A kernel that needs another instruction fails to compile. Look its types up, and add it here.
#pragma once

#include "scalar_unit.h"
#include "vector_unit.h"
