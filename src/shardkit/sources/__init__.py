"""Where images come from. base.py says what a source gives, and detect.py picks the kind."""
