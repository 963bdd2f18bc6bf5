"""How runs and tasks agree on a commit, and publish it. Start with `protocol.py`."""
