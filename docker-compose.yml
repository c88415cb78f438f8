# The gateway, PostgreSQL and vLLM on a CPU, which needs Arm64 or AVX2. docs/start.md has the commands.
# Set the ${VARIABLES} in the shell or in a .env file. For any other setting, mount a file at /data/pinfold.toml.
# That file overrides each PINFOLD_DEFAULT_ below, and a variable that you set overrides the file. Its `host` and `port`
# do not count, since the image listens on 8700: PINFOLD_PORT changes the port that is published.
# The log is in the `postgres` volume, which `docker compose down` keeps unless it is given --volumes.
# The inspector asks for the admin key: `docker compose exec gateway pinfold key admin` prints it.
name: pinfold

services:
  gateway:
    build:
      context: .
      target: ${GATEWAY_TARGET:-full}
    environment:
      PINFOLD_DEFAULT_UPSTREAM: http://vllm:8000/v1 # not used if the file has [[backends]]
      PINFOLD_DEFAULT_DATABASE: postgresql://pinfold@postgres/pinfold
      PGPASSWORD: ${POSTGRES_PASSWORD:-pinfold} # outside the URL, so that it needs no escaping
      PINFOLD_DEFAULT_ALLOW_OPEN: "true" # safe only while the port below is published on loopback
      PINFOLD_DEFAULT_ALLOWED_HOSTS: gateway
      # Passed on where they are set.
      PINFOLD_ADMIN_KEY:
      PINFOLD_ALLOWED_HOSTS:
      PINFOLD_UPSTREAM:
      PINFOLD_UPSTREAM_API:
      PINFOLD_UPSTREAM_KEY:
      PINFOLD_WINDOW:
      PINFOLD_WORKERS:
    ports:
      - 127.0.0.1:${PINFOLD_PORT:-8700}:8700
    extra_hosts:
      - host.docker.internal:host-gateway # on Linux, a backend there must listen on Docker's bridge address
    volumes:
      - gateway:/data
    # Not on vllm, so that `docker compose up gateway` leaves it out. The health check is in the image.
    depends_on:
      postgres:
        condition: service_healthy
    stop_grace_period: 130s # open streams get two minutes to finish
    restart: unless-stopped

  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: pinfold
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-pinfold} # takes effect when the volume is first made
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      # Over TCP: the temporary server of the first start answers on the Unix socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=pinfold]
      interval: 2s
      retries: 30
    restart: unless-stopped

  # Not published: a client that reached it directly would bypass the pins and the log.
  vllm:
    image: vllm/vllm-openai-cpu:${VLLM_VERSION:-v0.30.0}
    command:
      - ${MODEL:-Qwen/Qwen3-0.6B}
      - --max-model-len=${MODEL_WINDOW:-8192}
      - --enable-auto-tool-choice
      - --tool-call-parser=${TOOL_PARSER:-hermes}
      - --reasoning-parser=${REASONING_PARSER-qwen3} # empty for a model that does not reason
      - --enable-prefix-caching
      - --enable-prompt-tokens-details
      - --dtype=bfloat16
      - --max-num-seqs=4
      - --enforce-eager # compiling for a CPU takes minutes
      - --gpu-memory-utilization=0.3 # on a CPU, the share of RAM that must be free at the start
    environment:
      VLLM_CPU_KVCACHE_SPACE: ${VLLM_CPU_KVCACHE_SPACE:-2} # GiB; it must hold at least one window
      VLLM_NO_USAGE_STATS: "1"
      HF_HUB_DISABLE_TELEMETRY: "1"
      HF_TOKEN:
    cap_add:
      - SYS_NICE # to bind threads and memory
    shm_size: 4gb
    volumes:
      - models:/root/.cache
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
      interval: 10s
      timeout: 10s
      start_period: 30m # the first start downloads the model
    restart: unless-stopped

volumes:
  gateway:
  models:
  postgres:
