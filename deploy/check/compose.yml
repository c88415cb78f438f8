# What run.py lays over docker-compose.yml: a scripted backend in place of vLLM, and a mounted settings file.
services:
  gateway:
    volumes:
      - ./deploy/check/pinfold.toml:/data/pinfold.toml:ro

  scripted:
    build:
      context: .
      target: slim
    entrypoint:
      - python
      - -c
      - |
        import os, uvicorn
        from pinfold.lab.scripted import ScriptedBackend
        uvicorn.run(ScriptedBackend(4096).app, host=os.environ["PINFOLD_HOST"], port=int(os.environ["PINFOLD_PORT"]))
    environment:
      PINFOLD_PORT: "8000"
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/v1/models')"]
      interval: 2s
      start_period: 30s
