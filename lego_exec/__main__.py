import sys

from lego_exec import main

sys.exit(main())
