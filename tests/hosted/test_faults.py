import subprocess
import sys

import pytest

from support.supabase import ROOT


@pytest.mark.skipif(sys.platform != "linux", reason="finds Postgres's backends through /proc")
def test_every_finished_run_is_stored_and_assessed_once_when_every_process_is_killed():
    command = [sys.executable, ROOT / "benchmarks" / "faults.py"]
    result = subprocess.run(
        [*command, "--runs=1200", "--kills=3", "--minutes=4"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "1,200 finished" in result.stdout
