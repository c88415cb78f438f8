# vLLM on an NVIDIA GPU: docker compose -f docker-compose.yml -f docker-compose.nvidia.yml up
services:
  vllm:
    image: vllm/vllm-openai:${VLLM_VERSION:-v0.30.0}
    command:
      - ${MODEL:-Qwen/Qwen3-4B}
      - --max-model-len=${MODEL_WINDOW:-32768}
      - --enable-auto-tool-choice
      - --tool-call-parser=${TOOL_PARSER:-hermes}
      - --reasoning-parser=${REASONING_PARSER-qwen3}
      - --enable-prefix-caching
      - --enable-prompt-tokens-details
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
