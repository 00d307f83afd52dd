"""Checks of the deployment: connectivity, schema version, jobs and credentials."""

from collections.abc import Iterator

from aether import settings
from aether.client import ApiError
from aether.typed_client import DeploymentApi
from aether.wire.access import CallerIdentity
from aether.wire.error_codes import ErrorCode
from aether.wire.system import HealthProblem, JobsHealth, ProblemCode
from aether_stack.cli.api_client import get_error_code
from aether_stack.cli.diagnostics.check_result import CheckResult
from aether_stack.database.migration_files import get_migrations_directory

INGEST_ROLES = ("agent", "admin")
_CREDENTIAL_ERROR_CODES = (ErrorCode.UNAUTHENTICATED, ErrorCode.PERMISSION_DENIED, ErrorCode.RATE_LIMITED)
_SCHEDULE_FIX = "give the function a schedule: see HOSTED_MONITORING.md"
_CHECK_NAME_AND_FIX: dict[str, tuple[str, str]] = {
    ProblemCode.DISK_FULL: ("disk", "enlarge the database's disk, or delete runs and set a retention period"),
    ProblemCode.ASSESSMENT_STALLED: (
        "queue",
        "check that jobs run, and look in pg_stat_activity for a transaction that locks aether.baselines",
    ),
    ProblemCode.WEBHOOKS_STALLED: ("webhooks", _SCHEDULE_FIX),
    ProblemCode.TRACES_STALLED: ("traces", _SCHEDULE_FIX),
    ProblemCode.ARCHIVE_FAILING: ("archive", "`aether-observer archive status TENANT` shows the error"),
}


def check_health(api: DeploymentApi, config: settings.Settings) -> Iterator[CheckResult]:
    health = api.get_health()
    yield CheckResult("ok", "deployment", "the function and its database answer")
    yield _check_schema_version(health.schema_version)
    yield _check_jobs(health.jobs, is_embedded=config.embedded)
    for problem in health.problems:
        if problem.code not in (ProblemCode.JOBS_FAILING, ProblemCode.JOBS_STALE):
            yield _report_problem(problem, is_embedded=config.embedded)


def _report_problem(problem: HealthProblem, is_embedded: bool) -> CheckResult:
    name, fix = _CHECK_NAME_AND_FIX.get(problem.code, (problem.code, "upgrade the package"))
    # In no-server mode, queued work waits between commands.
    if is_embedded and problem.code != ProblemCode.DISK_FULL:
        return CheckResult("warn", name, problem.detail, "keep `aether-observer serve` running")
    return CheckResult("fail", name, problem.detail, fix)


def _check_schema_version(deployed_version: str | None) -> CheckResult:
    package_version = max(get_migrations_directory().glob("*.sql")).name.split("_")[0]
    if deployed_version is None or deployed_version < package_version:
        detail = (
            f"version {deployed_version} is older than this package's {package_version}"
            if deployed_version
            else "the database has not been migrated"
        )
        fix = "run `aether-observer db migrate` or `supabase db push` on the deployment's database"
        return CheckResult("fail", "schema", detail, fix)
    if deployed_version > package_version:
        detail = f"version {deployed_version} is newer than this package's {package_version}"
        return CheckResult("warn", "schema", detail, "upgrade the package")
    return CheckResult("ok", "schema", f"version {deployed_version}")


def _check_jobs(jobs: JobsHealth, is_embedded: bool) -> CheckResult:
    if jobs.failing:
        detail = f"failing: {', '.join(jobs.failing)}"
        return CheckResult("fail", "jobs", detail, "read last_error in aether.jobs")
    last_run = "never run" if jobs.seconds_since_run is None else f"last run {jobs.seconds_since_run} s ago"
    detail = f"{last_run}, {jobs.waiting_runs} runs wait"
    # In no-server mode, the scheduler started with this command and may not have run yet.
    if not jobs.fresh and not is_embedded:
        fix = "enable pg_cron, or have a scheduler call POST /jobs/run every minute"
        return CheckResult("fail", "jobs", detail, fix)
    return CheckResult("ok", "jobs", detail)


def check_credentials(caller: CallerIdentity) -> CheckResult:
    scope = f"tenant {caller.tenant_id}" if caller.tenant_id else "all tenants"
    detail = f"role {caller.role}, {scope}"
    if caller.role not in INGEST_ROLES:
        fix = "give agents a key of the role agent"
        return CheckResult("warn", "credentials", f"{detail}: it cannot send runs", fix)
    return CheckResult("ok", "credentials", detail)


def diagnose_api_error(error: ApiError, config: settings.Settings) -> CheckResult:
    if get_error_code(error) in _CREDENTIAL_ERROR_CODES:
        fix = f"check {settings.USERNAME_VARIABLE} and {settings.PASSWORD_VARIABLE}"
        return CheckResult("fail", "credentials", str(error), fix)
    if error.status == 503:
        fix = "check the function's database settings, and the database"
    elif config.embedded:
        fix = f"check {settings.DATA_DIR_VARIABLE}"
    else:
        variable = (
            settings.INGEST_URL_VARIABLE
            if settings.get_variable(settings.INGEST_URL_VARIABLE)
            else settings.DASHBOARD_URL_VARIABLE
        )
        fix = f"check {variable}, and that the deployment is running"
    return CheckResult("fail", "deployment", str(error), fix)
