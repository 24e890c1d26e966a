import sys

from shunt_trio.cli import main

sys.exit(main())
