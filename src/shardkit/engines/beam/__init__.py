"""The engine that runs the stages as an Apache Beam pipeline."""

import logging

# Without its gcp extra, Beam warns on import about BigQuery, which packing does not use.
logging.getLogger().addFilter(lambda record: not str(record.msg).startswith("apitools not found"))
