// Stands in for TileLang's header of this name. No kernel prints or asserts.
#pragma once
