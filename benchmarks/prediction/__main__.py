import sys

from benchmarks.prediction.command import main  # worker processes can import that module, but not this one

sys.exit(main())
