import sys

import shardkit.engines.beam.reports as moved

sys.modules[__name__] = moved  # MOVED
