import sys

from event_recorder.cli import main

sys.exit(main())
