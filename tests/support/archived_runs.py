"""A tenant whose runs are archived to a real S3 server."""

import json

from aether_ingest.archive.storage import get_storage
from aether_ingest.jobs import archiving
from support.chat_runs import make_chat_run, make_messages


class ArchivedTenant:
    def __init__(self, api, s3_server, tenant):
        self.api, self.s3_server, self.tenant = api, s3_server, tenant
        self.url = f"/workflows/{tenant}/support"
        self.storage = get_storage(api.db.settings)

    def make_turn(self, number, **fields):
        """Turn `number` of one conversation, whose history has all earlier turns."""
        texts = [
            f"message {index} about parcel{index}, long enough to be shared. " * 3
            for index in range(2 * number + 1)
        ]
        fields = {"session_id": "chat", "user_id": f"user-{number}"} | fields
        return make_chat_run(self.tenant, number, make_messages(*texts), **fields)

    def ingest_turns(self, count=3):
        self.api.ingest_runs([self.make_turn(number) for number in range(count)])

    def set_days(self, days=1):
        return self.api.put(f"/tenants/{self.tenant}/archive", {"days": days})

    def run_job(self):
        while archiving.process_batch(self.api.db):
            pass

    def archive_runs(self):
        self.set_days()
        self.run_job()

    def expire_leases(self):
        self.api.execute_sql("update aether.archive_objects set leased_until = now()")

    def get_status(self):
        return self.api.get(f"/tenants/{self.tenant}/archive")

    def read_objects(self):
        return self.s3_server.read_objects(f"runs/tenant={self.tenant}")

    def list_bucket_run_ids(self):
        lines = self.s3_server.read_lines(f"runs/tenant={self.tenant}")
        return sorted(json.loads(line)["run_id"] for line in lines)

    def export_runs(self):
        return self.api.get(f"/tenants/{self.tenant}/export")["items"]
