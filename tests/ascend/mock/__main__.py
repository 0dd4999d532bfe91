import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.ascend.mock import install

with tempfile.TemporaryDirectory() as folder:
    variables = os.environ | install(Path(folder), compute=True)
    sys.exit(subprocess.call([sys.executable, "-m", *sys.argv[1:]], env=variables))
