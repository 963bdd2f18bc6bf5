from shardkit.storage.gcs import service as service  # MOVED
from shardkit.storage.gcs import uploads as uploads
