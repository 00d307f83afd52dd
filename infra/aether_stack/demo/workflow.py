"""The workflow to which a demo scenario sends its traffic."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

import aether
from aether.typed_client import DeploymentApi, MonitorApi, WorkflowApi
from aether.wire.monitors import MonitorDefinition
from aether_stack.errors import StackError

DEMO_TENANT_ID = "demo"
FLUSH_TIMEOUT_SECONDS = 120


@dataclass
class DemoWorkflow:
    """Sends the agent's runs through the SDK, and the operator's requests through `admin_api`."""

    workflow_id: str
    end_time: datetime
    """When the simulated history ends."""
    admin_api: DeploymentApi
    run_count: int = 0

    @property
    def workflow_api(self) -> WorkflowApi:
        return WorkflowApi(self.admin_api.client, DEMO_TENANT_ID, self.workflow_id)

    def set_policy(self, policy: dict[str, Any]) -> None:
        self.workflow_api.put_policy(policy)

    def add_monitor(self, definition: MonitorDefinition) -> None:
        """Create the monitor, unless an interrupted scenario already has."""
        api = MonitorApi(self.admin_api.client, DEMO_TENANT_ID, self.workflow_id)
        if all(monitor.name != definition.name for monitor in api.list_monitors().items):
            api.create_monitor(definition)

    def open_run(self, **fields: Any) -> Any:
        """Run ids are deterministic, so repeating an interrupted scenario adds only the missing runs."""
        self.run_count += 1
        defaults = {"run_id": f"run-{self.run_count:04d}", "environment": "prod", "simulated": True}
        return aether.run(self.workflow_id, DEMO_TENANT_ID, **defaults | fields)

    def record_runs(self, *runs: dict[str, Any]) -> list[str]:
        """Log each run step by step through the SDK, and return the run ids."""
        run_ids = []
        for run in runs:
            fields = {name: value for name, value in run.items() if name != "steps"}
            with self.open_run(**fields) as active_run:
                run_ids.append(active_run.run_id)
                for step in run["steps"]:
                    aether.log_step(**step)
        return run_ids

    def wait_until_assessed(self) -> None:
        if pending_count := aether.flush(FLUSH_TIMEOUT_SECONDS):
            raise StackError(f"{pending_count} simulated records were not delivered")
        while self.admin_api.run_jobs().remaining:
            pass
