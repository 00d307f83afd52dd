"""Seed a local server with each demo scenario once, and create one key for the user's own agent."""

import json
import os
from datetime import UTC, datetime
from types import ModuleType
from typing import Any

from aether import settings
from aether.client import ApiError, Client
from aether.typed_client import DeploymentApi
from aether.wire.error_codes import ErrorCode
from aether_ingest.discovery import import_submodules
from aether_stack import output
from aether_stack.demo import scenarios
from aether_stack.demo.workflow import DemoWorkflow


class DemoSeeder:
    """Persists its state in `demo.json`, so that a restart reuses the key and adds no runs.

    The entry `key` is `[username, password]`. Each workflow id maps to `now`, the end time of its simulated
    history, and `played`, which is true once its scenario has completed.
    """

    def __init__(self, admin_client: Client) -> None:
        self._admin_api = DeploymentApi(admin_client)
        self._state_path = settings.get_data_directory() / "demo.json"
        self._state_path.touch(mode=0o600)
        self._state: dict[str, Any] = json.loads(self._state_path.read_bytes() or b"{}")

    def get_agent_environment(self) -> dict[str, str]:
        """Return the variables that connect an agent to the demo, creating its key if necessary."""
        if not self._has_valid_key():
            key = self._admin_api.create_key("demo", "agent")
            self._save_state("key", [key.username, key.password])
        username, password = self._state["key"]
        return {
            settings.ENABLED_VARIABLE: "true",
            settings.DASHBOARD_URL_VARIABLE: self._admin_api.client.url,
            settings.USERNAME_VARIABLE: username,
            settings.PASSWORD_VARIABLE: password,
        }

    def seed_workflows(self) -> dict[str, str]:
        """Run the scenarios that have not completed, and return every description by workflow id."""
        os.environ.update(self.get_agent_environment())
        scenario_modules = import_submodules(scenarios.__name__)
        descriptions = {}
        with output.show_progress("Simulating traffic", len(scenario_modules)) as advance_progress:
            for scenario in scenario_modules:
                workflow_id = scenario.__name__.rpartition(".")[2].replace("_", "-")
                self._seed_workflow(workflow_id, scenario)
                descriptions[workflow_id] = scenario.__doc__ or ""
                advance_progress(1)
        return descriptions

    def _seed_workflow(self, workflow_id: str, scenario: ModuleType) -> None:
        state = self._state.get(workflow_id) or {"now": datetime.now(UTC).isoformat(), "played": False}
        workflow = DemoWorkflow(workflow_id, datetime.fromisoformat(state["now"]), self._admin_api)
        if state["played"] and workflow.workflow_api.list_runs(limit=1).items:
            return
        self._save_state(workflow_id, state | {"played": False})
        scenario.simulate_traffic(workflow)
        workflow.wait_until_assessed()
        self._save_state(workflow_id, state | {"played": True})

    def _has_valid_key(self) -> bool:
        if "key" not in self._state:
            return False
        try:
            with Client(self._admin_api.client.url, *self._state["key"]) as agent_client:
                DeploymentApi(agent_client).get_current_caller()
        except ApiError as error:
            if error.code != ErrorCode.UNAUTHENTICATED:
                raise
            return False
        return True

    def _save_state(self, name: str, value: Any) -> None:
        self._state[name] = value
        self._state_path.write_text(json.dumps(self._state), "utf-8")
