"""What tests share: a real deployment, and runs to send it."""

import shutil
from pathlib import Path

ROOT = Path(__file__).parents[2]
UV = shutil.which("uv") or ROOT / ".tools" / "bin" / "uv"
# The headless shell is preferred because it starts no browser UI for each tab.
CHROMIUM = shutil.which("chromium-headless-shell") or shutil.which("chromium")
