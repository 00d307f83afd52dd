"""Build the Lambda zip: the SDK's models, the function, and their locked dependencies."""

import argparse
import shutil
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
MAX_ZIPPED_BYTES, MAX_UNZIPPED_BYTES = 50 * 2**20, 250 * 2**20


def run_uv(*arguments: str | Path) -> None:
    program = shutil.which("uv") or ROOT / ".tools" / "bin" / "uv"
    if status := subprocess.call([program, "--quiet", *arguments], cwd=ROOT):
        raise SystemExit(status)  # uv has printed the error


def build_zip(output: Path, python: str, architecture: str) -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        requirements = Path(temporary_directory, "requirements.txt")
        package = Path(temporary_directory, "package")
        interpreter = ("run", "--no-project", "--isolated", "--python", python, "python")
        run_uv(*interpreter, "-c", "")  # `uv run` fetches that Python if it is missing
        run_uv("export", "--frozen", "--no-dev", "--no-emit-project", "--extra=ingest", "-o", requirements)
        run_uv(
            *("pip", "install", "--python", python, f"--python-platform={architecture}-manylinux_2_34"),
            *("--only-binary=:all:", "--target", package, "-r", requirements),
        )
        for source in (ROOT / "sdk" / "aether", ROOT / "ingest_fn" / "aether_ingest"):
            shutil.copytree(source, package / source.name, ignore=shutil.ignore_patterns("__pycache__"))
        # Lambda's disk is read-only, so without bytecode every cold start would compile it all again.
        compile_all = ("-m", "compileall", "-qq", "-j0", "--invalidation-mode=unchecked-hash")
        run_uv(*interpreter, *compile_all, package)
        unzipped_bytes = 0
        for path in package.rglob("*"):
            path.chmod(0o755 if path.is_dir() else 0o644)  # the function runs as another user
            unzipped_bytes += path.stat().st_size
        Path(shutil.make_archive(str(output), "zip", package)).replace(output)
    zipped_bytes = output.stat().st_size
    print(f"{output}: {zipped_bytes / 2**20:.0f} MB, {unzipped_bytes / 2**20:.0f} MB unzipped")
    if zipped_bytes > MAX_ZIPPED_BYTES or unzipped_bytes > MAX_UNZIPPED_BYTES:
        raise SystemExit("error: the zip exceeds Lambda's limit of 50 MB, or 250 MB unzipped")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "dist" / "aether-lambda.zip")
    parser.add_argument("--python", default="3.15", help="must match the template's Runtime (default: 3.15)")
    parser.add_argument("--architecture", choices=["x86_64", "aarch64"], default="x86_64")
    args = parser.parse_args()
    build_zip(args.output.resolve(), args.python, args.architecture)
