"""Checks for data loss by sending SIGKILL to the function, Postgres and the senders during ingest.

    python benchmarks/faults.py [--runs 20000] [--senders 4] [--kills 18]

Every run that an SDK finished must end up stored once and assessed once, or the exit status is 1.
It times out after --minutes.
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from standard_run import make_standard_steps

import aether

ASSESSMENT_COUNTS_QUERY = """
select json_build_array(
    count(*), count(position), count(distinct (baseline, position)),
    (select sum(assessed_runs) from aether.baselines),
    (select sum(runs) from aether.rollups where grain = 'day'),
    (select sum(run_count) from aether.facts where dimension = 'status')
) from aether.assessments
"""


def read_finished_run_ids(journal):
    return journal.read_text().split()


def run_sender(journal):
    """Record runs up to each quota read from stdin, and append each finished run's id to `journal`."""
    with journal.open("ab", buffering=0) as journal_file:
        for line in sys.stdin:
            for n in range(len(read_finished_run_ids(journal)), int(line)):
                run_id = f"{journal.name}-{n}-{os.getpid()}"
                with aether.run(workflow_id=f"workflow-{n % 3}", tenant_id="faults", run_id=run_id):
                    for step in make_standard_steps(n):
                        aether.log_step(**step)
                journal_file.write(f"{run_id}\n".encode())
    while aether.flush(5):
        pass


def kill_postgres(directory):
    postmaster = int(next(directory.glob("*/postmaster.pid")).read_text().split()[0])
    os.kill(postmaster, signal.SIGSTOP)  # so that it starts no backend after they are listed
    backends = Path(f"/proc/{postmaster}/task/{postmaster}/children").read_text().split()
    for pid in (*map(int, backends), postmaster):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    time.sleep(0.5)


def inject_faults(args, directory, stack):
    import servers

    from aether_stack.database import postgres

    url, port, rng = (
        stack.enter_context(postgres.run_embedded_postgres(directory / "db")),
        servers.find_free_port(),
        random.Random(0),
    )
    server = stack.enter_context(servers.start_stack(url, port))
    environment = os.environ | server.sdk_environment | {"AETHER_DATA_DIR": str(directory / "spool")}
    journals = [directory / f"sender{n}" for n in range(args.senders)]

    def start_sender(journal):
        journal.touch()
        command = [sys.executable, __file__, "--send", journal]
        options = {"stdin": subprocess.PIPE, "stderr": subprocess.DEVNULL, "bufsize": 0}
        process = subprocess.Popen(command, env=environment, **options)
        stack.callback(process.kill)
        return process

    def raise_run_quota(fraction):
        for process in senders:
            process.stdin.write(b"%d\n" % (fraction * args.runs / args.senders))

    def count_stored_runs():
        return servers.query_scalar(url, "select count(*) from aether.runs")

    senders = [start_sender(journal) for journal in journals]
    for kill_index in range(args.kills):
        # Each kill occurs while a new fraction of the runs is being recorded, stored and assessed. Waiting
        # for the earlier fractions spreads the kills evenly over the traffic.
        while (stored_count := count_stored_runs()) < args.runs * (kill_index - 1) / args.kills:
            time.sleep(0.1)
        raise_run_quota((kill_index + 1) / args.kills)
        kill_target = ("function", "Postgres", "sender")[kill_index % 3]
        finished_count = len(read_finished_run_ids(journals[sender_index := rng.randrange(args.senders)]))
        while (
            len(read_finished_run_ids(journals[sender_index]))
            == finished_count
            < args.runs * (kill_index + 1) // args.kills // args.senders
        ):
            time.sleep(0.005)
        while kill_target != "sender" and count_stored_runs() == stored_count:
            time.sleep(0.02)
        time.sleep(rng.uniform(0, 0.03))
        print(f"killing the {kill_target} at {count_stored_runs():,} stored", flush=True)
        if kill_target == "function":
            server.process.kill()
            server.process.wait()
            server = stack.enter_context(servers.start_stack(url, port))
        elif kill_target == "Postgres":
            kill_postgres(directory / "db")
            postgres.ensure_running(directory / "db")
        else:
            senders[sender_index].kill()
            senders[sender_index].wait()
            senders[sender_index] = start_sender(journals[sender_index])
    raise_run_quota(1)
    for process in senders:
        process.communicate()
    server.wait_until_assessed()

    finished_run_ids = {run_id for journal in journals for run_id in read_finished_run_ids(journal)}
    stored_run_ids = servers.query_scalar(url, "select array_agg(run_id) from aether.runs")
    lost_run_ids, counts = (
        finished_run_ids - set(stored_run_ids),
        servers.query_scalar(url, ASSESSMENT_COUNTS_QUERY),
    )
    print(
        f"{len(finished_run_ids):,} finished, {len(stored_run_ids):,} stored, "
        f"{len(lost_run_ids)} lost; assessed and counted: {counts}"
    )
    # A sender may be killed between finishing a run and journaling it, so more runs may be stored than
    # journaled.
    return (
        len(finished_run_ids) == args.runs
        and not lost_run_ids
        and {*counts, len(set(stored_run_ids))} == {len(stored_run_ids)}
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, default in (("runs", 20_000), ("senders", 4), ("kills", 18), ("minutes", 15)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--send", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    signal.signal(signal.SIGALRM, lambda *_: sys.exit("error: timed out"))
    signal.alarm(60 * args.minutes)
    if args.send:
        sys.exit(run_sender(args.send))
    with TemporaryDirectory() as temporary_directory, ExitStack() as stack:
        sys.exit(not inject_faults(args, Path(temporary_directory).resolve(), stack))
