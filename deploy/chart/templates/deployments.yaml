{{- $commands := dict "web" "kueueui serve --host 0.0.0.0 --port 8000" }}
{{- if .Values.worker.replicas }}
{{- $_ := required "Workers need `secret`: a Secret with DATABASE_URL, REDIS_URL and KUEUEUI_SECRET_KEY." .Values.secret }}
{{- $_ := set $commands "worker" "celery --app kueueui.drivers.celery worker" }}
{{- $_ := set $commands "beat" "celery --app kueueui.drivers.celery beat" }}
{{- else if gt (int .Values.web.replicas) 1 }}
{{- fail "Several web pods cannot share SQLite. Set worker.replicas and secret too." }}
{{- end }}
{{- range $component, $command := $commands }}
{{- $own := get $.Values $component }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "kueueui.name" $ }}-{{ $component }}
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "kueueui.labels" $ | nindent 4 }}
spec:
  replicas: {{ dig "replicas" 1 $own }}
  {{- if not $.Values.worker.replicas }}
  # The volume can be mounted once.
  strategy: {type: Recreate}
  {{- end }}
  selector:
    matchLabels: {{- include "kueueui.labels" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $component }}
  template:
    metadata:
      labels: {{- include "kueueui.labels" $ | nindent 8 }}
        app.kubernetes.io/component: {{ $component }}
    spec: {{- include "kueueui.pod" (dict "root" $ "component" $component "command" $command "resources" $own.resources) | trim | nindent 6 }}
{{- end }}
