{{- define "kueueui.name" -}}
{{ ternary .Release.Name (printf "%s-kueueui" .Release.Name) (contains "kueueui" .Release.Name) | trunc 54 | trimSuffix "-" }}
{{- end }}

{{- define "kueueui.labels" -}}
app.kubernetes.io/name: kueueui
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "kueueui.settings" -}}
{{- $settings := dict "KUEUEUI_EVENTS" .Values.events "KUEUEUI_ACTIONS" .Values.actions "KUEUEUI_KUEUE_NAMESPACE" .Values.kueueNamespace }}
{{- $service := printf "%s.%s" (include "kueueui.name" .) .Release.Namespace }}
{{- $_ := set $settings "KUEUEUI_ALLOWED_HOSTS" (printf "%s,%s,%s.svc,%s.svc.cluster.local" (include "kueueui.name" .) $service $service $service) }}
{{- with .Values.publicUrl }}{{ $_ := set $settings "KUEUEUI_PUBLIC_URL" . }}{{ end }}
{{- with .Values.jobKinds }}{{ $_ := set $settings "KUEUEUI_JOB_KINDS" (toJson .) }}{{ end }}
{{- if .Values.ingress.enabled }}{{ $_ := set $settings "KUEUEUI_PROXY_COUNT" 1 }}{{ end }}
{{- if (.Values.caBundle).configMap }}{{ $_ := set $settings "SSL_CERT_FILE" "/etc/kueueui/ca/ca.crt" }}{{ end }}
{{- with .Values.clusterName }}{{ $_ := set $settings "KUEUEUI_CLUSTER_NAME" . }}{{ end }}
{{- $workers := list }}
{{- range .Values.multiKueueWorkers }}
{{- $name := required "Each of multiKueueWorkers needs a name." .name }}
{{- $workers = append $workers (printf "%s=/etc/kueueui/workers/%s/kubeconfig" $name $name) }}
{{- end }}
{{- with $workers }}{{ $_ := set $settings "KUEUEUI_WORKERS" (join "," .) }}{{ end }}
{{- range $name, $value := mergeOverwrite $settings .Values.env }}
- name: {{ $name }}
  value: {{ $value | toString | quote }}
{{- end }}
{{- end }}

{{/* A pod's spec. Takes the chart's context as `root`, and `component`, `command` and `resources`. */}}
{{- define "kueueui.pod" -}}
{{- $values := .root.Values }}
{{- /* Only the pods that run the background steps get the workers' credentials. */}}
{{- $runsSteps := eq .component (ternary "worker" "web" (gt (int $values.worker.replicas) 0)) }}
{{- $workers := ternary ($values.multiKueueWorkers | default list) list $runsSteps }}
{{- if has .component (list "web" "worker") }}
serviceAccountName: {{ include "kueueui.name" .root }}
{{- else }}
automountServiceAccountToken: false
{{- end }}
# A Service named kueueui would otherwise add KUEUEUI_* variables of its own.
enableServiceLinks: false
imagePullSecrets: {{ toJson $values.image.pullSecrets }}
nodeSelector: {{ toJson $values.nodeSelector }}
tolerations: {{ toJson $values.tolerations }}
securityContext:
  runAsNonRoot: true
  {{- $isDetected := .root.Capabilities.APIVersions.Has "security.openshift.io/v1" }}
  {{- if not (ternary $values.openshift $isDetected (kindIs "bool" $values.openshift)) }}
  runAsUser: 10001
  fsGroup: 10001
  {{- end }}
  seccompProfile: {type: RuntimeDefault}
volumes:
  - name: tmp
    emptyDir: {}
  - name: data
    {{- if $values.worker.replicas }}
    emptyDir: {}
    {{- else }}
    persistentVolumeClaim:
      claimName: {{ include "kueueui.name" .root }}
    {{- end }}
  {{- with ($values.caBundle).configMap }}
  - name: ca
    configMap:
      name: {{ . }}
      items: [{key: {{ $values.caBundle.key | default "ca.crt" | quote }}, path: ca.crt}]
  {{- end }}
  {{- range $index, $worker := $workers }}
  - name: worker-{{ $index }}
    secret:
      secretName: {{ required "Each of multiKueueWorkers needs a secret." $worker.secret | quote }}
      items: [{key: {{ $worker.key | default "kubeconfig" | quote }}, path: kubeconfig}]
  {{- end }}
containers:
  - name: {{ .component }}
    image: {{ printf "%s:%s" $values.image.repository ($values.image.tag | default .root.Chart.AppVersion | toString) | quote }}
    command: {{ splitList " " .command | toJson }}
    env: {{- include "kueueui.settings" .root | trim | nindent 6 }}
    {{- with $values.secret }}
    envFrom:
      - secretRef:
          name: {{ . }}
    {{- end }}
    resources: {{ toJson .resources }}
    securityContext:
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities: {drop: [ALL]}
    volumeMounts:
      - {name: tmp, mountPath: /tmp}
      - {name: data, mountPath: /data}
      {{- if ($values.caBundle).configMap }}
      - {name: ca, mountPath: /etc/kueueui/ca, readOnly: true}
      {{- end }}
      {{- range $index, $worker := $workers }}
      - {name: worker-{{ $index }}, mountPath: {{ printf "/etc/kueueui/workers/%s" $worker.name | quote }}, readOnly: true}
      {{- end }}
    {{- if eq .component "web" }}
    ports:
      - {name: http, containerPort: 8000}
    startupProbe:
      httpGet: {path: /healthz, port: http}
      periodSeconds: 5
      failureThreshold: 120
    livenessProbe:
      httpGet: {path: /healthz, port: http}
      timeoutSeconds: 10
      failureThreshold: 6
    readinessProbe:
      httpGet: {path: /readyz, port: http}
      timeoutSeconds: 10
    {{- end }}
{{- end }}
