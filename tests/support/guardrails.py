"""Test client for the guardrail routes of one workflow."""

from itertools import count

from support.runs import make_run


class GuardedWorkflow:
    """The workflow `support` of one tenant."""

    def __init__(self, api, tenant):
        self.api, self.tenant = api, tenant
        self.path = f"/workflows/{tenant}/support/guardrails"
        self._run_indexes = count()

    def put_policy(self, mode="block", **policy):
        return self.api.put(f"{self.path}/policy", {"mode": mode, **policy})

    def make_run(self, *steps, **fields):
        return make_run(self.tenant, next(self._run_indexes), steps=list(steps), **fields)

    def evaluate_run(self, *steps, **fields):
        """Sends the next run and returns its guardrail result."""
        return self.api.observe_run(self.make_run(*steps, **fields))["guardrail_result"]

    def check_action(self, action, arguments=None, **fields):
        calls = [{"action": action, "arguments": arguments or {}}]
        return self.api.post(f"{self.path}/check", {"calls": calls, "run_id": "open"} | fields)

    def run_backtest(self, policy, **params):
        return self.api.post(f"{self.path}/backtest", policy, **params)

    def list_incidents(self, **params):
        return self.api.get(f"{self.path}/incidents", **params)["items"]

    def list_approvals(self, state="pending"):
        return self.api.get("/approvals", tenant_id=self.tenant, state=state)["items"]

    def decide_approval(self, decision, **body):
        (request,) = self.list_approvals()
        return self.api.post(f"/approvals/{request['id']}/{decision}", body)


def get_violation_kinds(result):
    return [violation["kind"] for violation in result["violations"]]


def get_violated_rules(result):
    return [violation["rule"] for violation in result["violations"]]
