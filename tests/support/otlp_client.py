"""A client of the OTLP endpoint."""

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from support.spans import format_trace_id, make_export_request

PROTOBUF_HEADERS = {"content-type": "application/x-protobuf"}


class OtlpClient:
    """A client of /v1/traces for one tenant, which can simulate elapsed time."""

    def __init__(self, api, tenant):
        self.api, self.tenant = api, tenant
        self.agent = api.create_role_client("agent", tenant)

    def export_spans(self, *spans, resource=None):
        body = make_export_request(*spans, resource=resource).SerializeToString()
        response = self.agent.post("/v1/traces", content=body, headers=PROTOBUF_HEADERS)
        assert (response.status_code, response.headers["content-type"]) == (
            200,
            PROTOBUF_HEADERS["content-type"],
        )
        return ExportTraceServiceResponse.FromString(response.content).partial_success

    def advance_clock(self, seconds):
        self.api.execute_sql(
            "update aether.traces set due_at = due_at - %s * interval '1 s',"
            " leased_until = leased_until - %s * interval '1 s' where tenant_id = %s",
            *(seconds, seconds, self.tenant),
        )

    def run_jobs_after(self, seconds):
        self.advance_clock(seconds)
        self.api.run_jobs()

    def list_runs(self, workflow="support"):
        return self.api.get(f"/workflows/{self.tenant}/{workflow}/history")["items"]

    def get_run(self, trace=1):
        return self.api.get(f"/workflows/{self.tenant}/support/runs/{format_trace_id(trace)}")

    def list_pending_traces(self):
        return self.api.get("/traces/pending", tenant_id=self.tenant)["items"]

    def select_rows(self, table):
        tenant_condition = "workflow in (select id from aether.workflows where tenant_id = %s)"
        return self.api.execute_sql(f"select * from aether.{table} where {tenant_condition}", self.tenant)
