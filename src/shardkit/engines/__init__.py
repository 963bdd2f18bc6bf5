"""Scheduling the stages of a pack: on this machine's cores, or on Apache Beam."""
