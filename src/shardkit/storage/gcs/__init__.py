"""Google Cloud Storage. Importing `store` loads its client library.

From the top down: `store` is the Store. It has `downloads`, `uploads` and `scan` for bytes and
listings, and `bucket` for single calls. Every request passes through `service`, which retries it,
signs it with `credentials`, sends it over `connections` and has `failures` explain a refusal. A
read that is late is repeated by `second_requests`.
"""
