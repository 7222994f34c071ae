import sys

from fastbatch.cli.main import main

sys.exit(main())
