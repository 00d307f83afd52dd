"""Sends batches from several senders, and measures the rate at which a server stores them."""

import gzip
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event
from uuid import uuid4

import servers
from isal import igzip
from standard_run import make_standard_run

BATCH_SIZE, SENDER_COUNT = 50, 4
INGEST_PATH, TRACES_PATH = "/api/ingest", "/v1/traces"
NATIVE_HEADERS = {"content-type": "application/json", "content-encoding": "gzip"}


def split_into_batches(runs, size=BATCH_SIZE):
    return [runs[start : start + size] for start in range(0, len(runs), size)]


def encode_native_body(runs):
    return gzip.compress(json.dumps({"runs": runs}, separators=(",", ":")).encode(), 1)


def send_bodies(server, path, bodies, headers):
    with ThreadPoolExecutor(SENDER_COUNT) as pool:
        list(pool.map(lambda body: server.send_request("POST", path, content=body, headers=headers), bodies))


def measure_ingest_rate(
    server,
    path,
    bodies,
    headers,
    count_query,
    wait_for_completion=lambda: None,
    warm_up_count=2 * SENDER_COUNT,
):
    """Return the increase of `count_query` per second. The first batches are an untimed warm-up."""
    send_bodies(server, path, bodies[:warm_up_count], headers)
    wait_for_completion()
    servers.query_scalar(server.database_url, "checkpoint")
    count_before, start_time = servers.query_scalar(server.database_url, count_query), time.perf_counter()
    send_bodies(server, path, bodies[warm_up_count:], headers)
    wait_for_completion()
    elapsed = time.perf_counter() - start_time
    return (servers.query_scalar(server.database_url, count_query) - count_before) / elapsed


@contextmanager
def saturate_ingest(server, tenant_id, sender_count=SENDER_COUNT):
    """Send new standard runs without a pause during the block."""
    template = json.dumps({"runs": [make_standard_run(n, tenant_id) for n in range(BATCH_SIZE)]}).encode()
    has_ended = Event()

    def send_until_ended():
        while not has_ended.is_set():
            body = igzip.compress(template.replace(b'"run-', b'"%b-' % uuid4().hex.encode()), 1)
            server.send_request("POST", INGEST_PATH, content=body, headers=NATIVE_HEADERS)

    with ThreadPoolExecutor(sender_count) as pool:
        senders = [pool.submit(send_until_ended) for _ in range(sender_count)]
        try:
            yield
        finally:
            has_ended.set()
        for sender in senders:
            sender.result()


def start_workers(stack):
    """Load `serve` until its workers are ready, as they are on a busy server."""
    with saturate_ingest(stack, "warm-up"):
        while not stack.list_worker_pids():
            time.sleep(0.05)
    while not stack.has_ready_workers():
        time.sleep(0.05)
    stack.wait_until_assessed()
