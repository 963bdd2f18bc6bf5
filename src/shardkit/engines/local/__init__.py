"""The engine that runs the stages on this machine's cores."""
