apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "kueueui.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "kueueui.labels" . | nindent 4 }}
{{- $patchVerbs := list "patch" "impersonate-on:user-info:patch" "impersonate-on:serviceaccount:patch" }}
{{- $verbsOnJobs := dict "read" (list "get" "list" "watch") "actions" $patchVerbs }}
{{- range $purpose, $wanted := dict "read" true "events" .Values.events "actions" .Values.actions }}
{{- if $wanted }}
{{- range $.Files.Get (printf "roles/%s.yaml" $purpose) | splitList "\n---\n" }}
{{- $role := fromYaml . }}
{{- $rules := $role.rules }}
{{- $name := printf "%s-%s" (include "kueueui.name" $) $purpose }}
{{- $metadata := dict "name" $name "labels" (include "kueueui.labels" $ | fromYaml) }}
{{- if eq $role.kind "Role" }}
{{- $_ := set $metadata "namespace" $.Values.kueueNamespace }}
{{- else if hasKey $verbsOnJobs $purpose }}
{{- range $.Values.jobKinds }}
{{- $plural := .plural | default (printf "%ss" (lower .kind)) }}
{{- $rules = append $rules (dict "apiGroups" (list .group) "resources" (list $plural) "verbs" (get $verbsOnJobs $purpose)) }}
{{- end }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $role.kind }}
metadata: {{- toYaml $metadata | nindent 2 }}
rules: {{- toYaml $rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $role.kind }}Binding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $role.kind }}
  name: {{ $name }}
subjects:
  - kind: ServiceAccount
    name: {{ include "kueueui.name" $ }}
    namespace: {{ $.Release.Namespace }}
{{- end }}
{{- end }}
{{- end }}
