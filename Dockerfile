# Targets: `full` (the default) compresses prose with LLMLingua-2 and recalls by meaning; `slim` has neither, nor torch.

FROM python:3.12-slim AS base


FROM base AS build
ENV UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1 VIRTUAL_ENV=/opt/venv UV_CONSTRAINT=/src/constraints.txt
WORKDIR /src
RUN pip install --no-cache-dir uv && uv venv /opt/venv
# Dependencies come before the source, so that a change to the code does not install them again.
COPY pyproject.toml deploy/constraints.txt ./
RUN uv pip install -r pyproject.toml --extra otel
RUN TIKTOKEN_CACHE_DIR=/opt/tiktoken /opt/venv/bin/python -c "import tiktoken; tiktoken.get_encoding('cl100k_base')"

FROM build AS wheel
COPY . .
RUN uv build --wheel --out-dir /dist

FROM build AS build-slim
COPY --from=wheel /dist /dist
RUN uv pip install --no-deps /dist/*.whl

FROM build AS build-full
RUN uv pip install --torch-backend cpu -r pyproject.toml --extra llmlingua --extra embeddings
COPY --from=wheel /dist /dist
RUN uv pip install --no-deps /dist/*.whl


FROM base AS runtime
RUN useradd --uid 10001 --user-group --home-dir /data pinfold && install -d -o pinfold -g pinfold /data
COPY --from=build /opt/tiktoken /opt/tiktoken
ENV PATH=/opt/venv/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    TIKTOKEN_CACHE_DIR=/opt/tiktoken \
    XDG_DATA_HOME=/data \
    PINFOLD_HOST=0.0.0.0 \
    PINFOLD_PORT=8700
USER 10001:10001
WORKDIR /data
VOLUME /data
EXPOSE 8700
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s CMD ["python", "-c", \
    "import http.client as h, os; c = h.HTTPConnection('127.0.0.1', int(os.environ['PINFOLD_PORT'])); c.request('GET', '/readyz'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["pinfold"]
CMD ["serve"]

FROM runtime AS slim
COPY --from=build-slim /opt/venv /opt/venv

FROM runtime AS full
COPY --from=build-full /opt/venv /opt/venv
ENV PINFOLD_DEFAULT_COMPRESSOR=microsoft/llmlingua-2-bert-base-multilingual-cased-meetingbank \
    PINFOLD_DEFAULT_EMBEDDER=Xenova/all-MiniLM-L6-v2 \
    HF_HOME=/data/huggingface \
    HF_HUB_DISABLE_TELEMETRY=1
