import os as os  # MOVED to local.sources
