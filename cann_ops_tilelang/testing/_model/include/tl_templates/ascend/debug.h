// Stands in for TileLang's header of this name. Printing and device asserts are not modelled.
#pragma once
