# The server, on the CPU. This file has not been built by the project, whose machines run no Docker
# engine. docs/server.md shows how to run it.
FROM python:3.13-slim AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++
COPY . /source
RUN python -m venv /opt/kapitsa && /opt/kapitsa/bin/pip install --no-cache-dir "/source[serve,embed]"

FROM python:3.13-slim
COPY --from=build /opt/kapitsa /opt/kapitsa
RUN useradd --create-home kapitsa && install --directory --owner kapitsa /data
USER kapitsa
ENV PATH=/opt/kapitsa/bin:$PATH HF_HOME=/data/huggingface KAPITSA_HOME=/data/kapitsa
VOLUME /data
EXPOSE 8000
# The first start downloads and converts the model.
HEALTHCHECK --start-period=30m \
  CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health')"]
# It starts only with KAPITSA_API_KEY, --api-key or --no-api-key.
ENTRYPOINT ["kapitsa", "serve", "--host", "0.0.0.0"]
