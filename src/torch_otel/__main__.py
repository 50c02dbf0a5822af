import sys

from torch_otel.cli import main

sys.exit(main())
