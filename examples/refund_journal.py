"""The agent reports one refund, but the payment service's journal records two.

python examples/refund_journal.py [JOURNAL]

A mock service on a loopback port makes the payment and then responds with 504. The tool retries and reports
one success. The command printed at the end detects the duplicate payment.
"""

import json
import shlex
import sys
import threading
import uuid
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import httpx

import aether

JOURNAL_PATH = Path(sys.argv[1] if len(sys.argv) > 1 else "payments.jsonl")


class PaymentHandler(BaseHTTPRequestHandler):
    statuses = iter([504, 200])

    def do_POST(self):
        refund = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        entry = {"event_id": self.headers["X-Event-Id"], "timestamp": datetime.now(UTC).isoformat(), **refund}
        with JOURNAL_PATH.open("a") as journal:
            print(json.dumps(entry), file=journal)
        self.send_response(next(self.statuses))
        self.end_headers()

    def log_message(self, *_):
        pass


service = HTTPServer(("127.0.0.1", 0), PaymentHandler)
threading.Thread(target=service.serve_forever, daemon=True).start()


@aether.tool
def refund(order_id: str, amount: int) -> str:
    headers = {"X-Event-Id": aether.event_id()}
    for _attempt in range(3):
        response = httpx.post(
            f"http://127.0.0.1:{service.server_port}/refunds",
            json={"order_id": order_id, "amount": amount},
            headers=headers,
            trust_env=False,
        )
        if response.is_success:
            break
    response.raise_for_status()
    return "refunded"


run_id = f"refund-{uuid.uuid4().hex[:8]}"
with aether.run(workflow_id="refunds", tenant_id="acme", run_id=run_id):
    refund("ORD-1042", 500)

command = ["aether-observer", "observability", "compare", "acme", "refunds", run_id, str(JOURNAL_PATH)]
print("The agent refunded once. Compare that with the journal:")
print(shlex.join([*command, "--uncertainty-ms", "1"]))
