import sys

from kapitsa._cli.main import main

sys.exit(main())
