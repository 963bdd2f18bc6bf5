# One image for Dataflow's workers and for the Flex Template's launcher. Build it from the root of
# the checkout, with the Python environment active that will submit the jobs:
#
#   IMAGE=REPOSITORY/shardkit:$(python pipelines/image.py tag)
#   docker build -f pipelines/Dockerfile $(python pipelines/image.py build-args) \
#       --build-arg IMAGE="$IMAGE" -t "$IMAGE" .

# No defaults: workers refuse a job from other versions, so a build without these must fail.
ARG PYTHON
ARG BEAM

FROM apache/beam_python${PYTHON}_sdk:${BEAM} AS beam
# Only the launcher program is taken from here, so this Python version does not matter.
FROM gcr.io/dataflow-templates-base/python311-template-launcher-base:latest AS launcher

# Beam's own image would bring TensorFlow, which packing does not need.
FROM python:${PYTHON}-slim
ARG BEAM
ARG CODECS
COPY --from=beam /opt/apache/beam /opt/apache/beam
COPY --from=launcher /opt/google/dataflow/python_template_launcher /opt/google/dataflow/

COPY pyproject.toml hatch_build.py README.md LICENSE /opt/shardkit/
COPY src /opt/shardkit/src
RUN pip install --no-cache-dir "/opt/shardkit[dataflow]" "apache-beam==${BEAM}" \
    $(echo "${CODECS}" | tr , " ") && pip check

COPY pipelines/pack.py /opt/shardkit/pack.py
ARG IMAGE=""
ENV FLEX_TEMPLATE_PYTHON_PY_FILE=/opt/shardkit/pack.py \
    SHARDKIT_WORKER_IMAGE=${IMAGE}

ENTRYPOINT ["/opt/apache/beam/boot"]
