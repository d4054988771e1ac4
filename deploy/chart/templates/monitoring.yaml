{{- $name := include "kueueui.name" . }}
{{- $labels := include "kueueui.labels" . | fromYaml }}
{{- $metadata := dict "name" $name "namespace" .Release.Namespace }}
{{- with .Values.serviceMonitor }}{{ if .enabled }}
{{- $account := printf "%s-metrics" $name }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{ merge (dict "labels" (merge (dict) (.labels | default dict) $labels)) $metadata | toJson }}
spec:
  selector:
    matchLabels: {{ toJson $labels }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ .interval | default "30s" | quote }}
      # The label `namespace` of some metrics is a tenant's.
      honorLabels: true
      authorization:
        credentials: {name: {{ .tokenSecret | default $account | quote }}, key: token}
{{- if not .tokenSecret }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: {{ $account }}, namespace: {{ $.Release.Namespace | quote }}, labels: {{ toJson $labels }}}
automountServiceAccountToken: false
---
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
metadata:
  name: {{ $account }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{ toJson $labels }}
  annotations:
    kubernetes.io/service-account.name: {{ $account }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: {{ $account }}, labels: {{ toJson $labels }}}
rules:
  - {apiGroups: [kueue.x-k8s.io], resources: [workloads], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: {{ $account }}, labels: {{ toJson $labels }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $account }}}
subjects:
  - {kind: ServiceAccount, name: {{ $account }}, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
{{- end }}{{ end }}
{{- with .Values.prometheusRule }}{{ if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{ merge (dict "labels" (merge (dict) (.labels | default dict) $labels)) $metadata | toJson }}
spec: {{- $.Files.Get "monitoring/alerts.yaml" | nindent 2 }}
{{- end }}{{ end }}
{{- with .Values.grafanaDashboard }}{{ if .enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-grafana
  namespace: {{ .namespace | default $.Release.Namespace | quote }}
  labels: {{ merge (dict) (.labels | default (dict "grafana_dashboard" "1")) $labels | toJson }}
data:
  kueueui.json: {{ $.Files.Get "monitoring/grafana.json" | toJson }}
{{- end }}{{ end }}
