import sys

from kapitsa.cli.main import main

sys.exit(main())
