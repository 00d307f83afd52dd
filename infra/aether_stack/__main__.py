import sys

from aether_stack.cli.main import main

sys.exit(main())
