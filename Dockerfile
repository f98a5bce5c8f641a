FROM python:3.11-slim-bookworm AS build
RUN python -m venv /opt/shardforge
WORKDIR /source
COPY requirements/base.txt requirements/base.txt
RUN /opt/shardforge/bin/pip install --no-cache-dir -r requirements/base.txt
COPY . .
RUN /opt/shardforge/bin/pip install --no-cache-dir --no-deps .

FROM python:3.11-slim-bookworm
RUN useradd --uid 10001 --create-home shardforge && install -d -o shardforge -m 700 /data
COPY --from=build /opt/shardforge /opt/shardforge
ENV PATH=/opt/shardforge/bin:$PATH SHARDFORGE_DATA_DIR=/data SHARDFORGE_LOG_FORMAT=json
USER 10001
WORKDIR /home/shardforge
EXPOSE 8000
ENTRYPOINT ["shardforge"]
CMD ["--help"]
