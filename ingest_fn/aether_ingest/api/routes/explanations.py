"""Model-written explanations of alerts."""

from aether.wire.evaluators import AlertExplanation
from aether_ingest.api.admission import wrap_with_model_admission
from aether_ingest.api.auth import Operator
from aether_ingest.api.dependencies import WORKFLOW_PATH, Db, Workflow
from aether_ingest.api.responses import create_router
from aether_ingest.api.routes.alerts import GET_ALERT, AlertId
from aether_ingest.evaluators.explanation import generate_explanation

router = create_router("alerts")


@router.post(WORKFLOW_PATH + "/alert-explanations/{alert_id}")
@wrap_with_model_admission
def explain_alert(_: Operator, db: Db, workflow: Workflow, alert_id: AlertId) -> AlertExplanation:
    """Ask the configured model to explain the alert from its example runs. The answer is not stored."""
    return generate_explanation(db, workflow, db.execute(GET_ALERT, {**workflow, "id": alert_id}))
