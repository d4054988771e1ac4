{{- if .Values.worker.replicas }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "kueueui.name" . }}-migrate
  namespace: {{ .Release.Namespace }}
  labels: {{- include "kueueui.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 3
  template:
    spec:
      restartPolicy: Never
      {{- include "kueueui.pod" (dict "root" . "component" "migrate" "command" "django-admin migrate --settings kueueui.settings" "resources" .Values.worker.resources) | trim | nindent 6 }}
{{- else }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "kueueui.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "kueueui.labels" . | nindent 4 }}
  annotations:
    # It holds the audit log and the timelines.
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.volume.storageClass }}
  storageClassName: {{ . }}
  {{- end }}
  resources:
    requests:
      storage: {{ .Values.volume.size }}
{{- end }}
