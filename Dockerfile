FROM python:3.15-slim AS build
WORKDIR /source
COPY requirements.lock .
RUN python -m venv /opt/kueueui && /opt/kueueui/bin/pip install --no-deps --requirement requirements.lock
COPY . .
RUN /opt/kueueui/bin/pip install --no-deps .

FROM python:3.15-slim
COPY --from=build /opt/kueueui /opt/kueueui
# OpenShift runs the image as an arbitrary user in group 0.
RUN useradd --uid 10001 --no-create-home kueueui && install --directory --owner kueueui --group 0 --mode 770 /data
ENV PATH=/opt/kueueui/bin:$PATH HOME=/tmp KUEUEUI_DATA_DIR=/data PYTHONUNBUFFERED=1
USER 10001
EXPOSE 8000
CMD ["kueueui", "serve", "--host", "0.0.0.0", "--port", "8000"]
