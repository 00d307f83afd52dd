"""Files that ship with the code."""

from pathlib import Path


def get_migrations_directory() -> Path:
    """A wheel carries the migrations inside the package; an editable install reads the checkout's."""
    package = Path(__file__).parent
    packaged = package / "migrations"
    return packaged if packaged.is_dir() else package.parents[2] / "supabase" / "migrations"
