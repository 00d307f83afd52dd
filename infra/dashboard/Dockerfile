# Build from the repository's root: docker build -f infra/dashboard/Dockerfile -t aether-dashboard .
FROM python:3.15-slim
WORKDIR /aether
COPY . .
RUN pip install --no-cache-dir uv && uv sync --locked --no-cache --no-dev --no-editable --compile-bytecode --extra dashboard
USER nobody
ENV HOME=/tmp PORT=8501
EXPOSE 8501
# Requires AETHER_API_URL and no credentials. The host's proxy terminates TLS and sets X-Forwarded-Proto.
CMD ["sh", "-c", "exec .venv/bin/uvicorn aether_dashboard.app:app --host 0.0.0.0 --port $PORT --forwarded-allow-ips '*'"]
