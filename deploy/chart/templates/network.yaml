apiVersion: v1
kind: Service
metadata:
  name: {{ include "kueueui.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "kueueui.labels" . | nindent 4 }}
spec:
  selector: {{- include "kueueui.labels" . | nindent 4 }}
    app.kubernetes.io/component: web
  ports:
    - {name: http, port: 80, targetPort: http}
{{- if .Values.ingress.enabled }}
{{- $url := required "An Ingress needs publicUrl." .Values.publicUrl | urlParse }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ include "kueueui.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "kueueui.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.ingress.annotations }}
spec:
  {{- with .Values.ingress.className }}
  ingressClassName: {{ . }}
  {{- end }}
  {{- with .Values.ingress.tlsSecret }}
  tls:
    - hosts: [{{ $url.hostname | quote }}]
      secretName: {{ . }}
  {{- end }}
  rules:
    - host: {{ $url.hostname | quote }}
      http:
        paths:
          - path: {{ $url.path | trimSuffix "/" | default "/" }}
            pathType: Prefix
            backend:
              service:
                name: {{ include "kueueui.name" . }}
                port: {name: http}
{{- end }}
