import sys

from tailfuse.cli import main

sys.exit(main())
