"""Print the server's URL, then serve until standard input closes.

Each line of input is answered with the number of requests so far, and of those that stalled.
"""

import argparse
import gc
import sys

from tests.support.gcs_server import Faults, GcsServer

parser = argparse.ArgumentParser(prog="python -m tests.support.gcs_server", description=__doc__)
parser.add_argument("buckets", nargs="+", metavar="BUCKET[=FOLDER]")
parser.add_argument("--port", type=int, default=0)
parser.add_argument("--latency", type=float, default=0.0, help="seconds added to each request")
parser.add_argument("--page-latency", type=float, default=0.0, help="and to each list page")
parser.add_argument("--failing", type=float, default=0.0, help="the share of requests that fail")
parser.add_argument("--stalling", type=float, default=0.0, help="the share of downloads that stall")
parser.add_argument("--certificate", help="a PEM file with a certificate and its key, for TLS")
options = parser.parse_args()

faults = Faults.failing(options.failing, latency=options.latency, page_latency=options.page_latency)
faults.stalled_downloads = options.stalling
server = GcsServer(faults, certificate=options.certificate, port=options.port, keep_log=False)
for bucket in options.buckets:
    name, _, folder = bucket.partition("=")
    server.make_bucket(name, folder=folder or None).names()
gc.freeze()
with server:
    print(server.url, flush=True)
    for _ in sys.stdin:
        print(server.by_fault.total(), server.by_fault["stall"], flush=True)
