UV := $(shell command -v uv || echo .tools/bin/uv)
# Without Node, the tests that run Supabase's own tools skip.
NODE_TOOLS := $(if $(shell command -v npm),tests/hosted/node_modules/.package-lock.json)

.PHONY: install demo tools test lint lambda migration

install: .venv/.server

demo: .venv/.server
	@exec .venv/bin/aether-observer demo $(if $(PORT),--port $(PORT))

tools: .venv/.installed $(NODE_TOOLS) .tools/actionlint/bin/actionlint .tools/minio/bin/minio

# Where PYTHONDONTWRITEBYTECODE is set, each subprocess of a test would otherwise compile the sources again.
test: .venv/.installed $(NODE_TOOLS) .tools/minio/bin/minio
	.venv/bin/python -m compileall -q -j0 sdk ingest_fn dashboard infra tests/support
	.venv/bin/pytest -n 2 --dist loadfile $(PYTEST_ARGS)

lint: .venv/.installed .tools/actionlint/bin/actionlint
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports --no-logo
	.venv/bin/deptry sdk ingest_fn dashboard infra
	.venv/bin/sqlfluff lint --processes 2 supabase/schemas infra/vercel
	.venv/bin/cfn-lint infra/aws/template.yaml
	.tools/actionlint/bin/actionlint -shellcheck .tools/actionlint/bin/shellcheck

lambda: | $(UV)
	python3 infra/aws/build.py

migration: .venv/.installed tests/hosted/node_modules/.package-lock.json
	.venv/bin/python supabase/draft_migration.py '$(NAME)' $(if $(RENAMES),--renames '$(RENAMES)')

.venv/.server: pyproject.toml uv.lock | $(UV)
	$(UV) sync --locked --compile-bytecode --inexact --no-dev --group examples --extra server
	@touch $@

.venv/.installed: pyproject.toml uv.lock | $(UV)
	$(UV) sync --locked --compile-bytecode
	@touch $@

tests/hosted/node_modules/.package-lock.json: tests/hosted/package-lock.json
	npm ci --silent --prefix tests/hosted

# Installs the conda-forge packages $(2) in .tools/$(1).
install_conda_packages = .venv/bin/python -c "import asyncio, rattler; \
	found = rattler.solve(['conda-forge'], '$(2)'.split(), virtual_packages=rattler.VirtualPackage.detect()); \
	asyncio.run(rattler.install(asyncio.run(found), '.tools/$(1)', show_progress=False))"

.tools/actionlint/bin/actionlint: | .venv/.installed
	$(call install_conda_packages,actionlint,actionlint shellcheck)

.tools/minio/bin/minio: | .venv/.installed
	$(call install_conda_packages,minio,minio-server)

.tools/bin/uv:
	python3 -m venv .tools
	.tools/bin/pip install --quiet uv
