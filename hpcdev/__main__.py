import sys

from hpcdev.cli import main

sys.exit(main())
