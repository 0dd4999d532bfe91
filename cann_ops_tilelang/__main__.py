import sys

from cann_ops_tilelang.cli import main

sys.exit(main())
