image:
  # No image is published: build the Dockerfile and push it to your registry.
  repository: kueueui
  tag: "" # default: the chart's appVersion
  pullSecrets: []

# The address that people use. Its host is the Ingress's, and its path is the URL prefix.
publicUrl: ""

ingress:
  enabled: false
  className: ""
  annotations: {}
  tlsSecret: ""

# Switching one of these off also leaves out its ClusterRole.
events: true
actions: true

# Where Kueue runs. The dashboard may read ConfigMaps and Leases only there.
kueueNamespace: kueue-system

# In-house kinds of job, as in KUEUEUI_JOB_KINDS. The roles grow to cover them.
jobKinds: []

# Shown in the header and in each page's title.
clusterName: ""

# On a MultiKueue manager, the workers to read, as {name, secret, key}. `name` is the MultiKueueCluster's. `secret` is an
# existing Secret whose `key` (default: kubeconfig) is a kubeconfig with the read role on that worker.
multiKueueWorkers: []

# Any other setting in docs/configuration.md, as NAME: value.
env: {}

# An existing Secret whose keys become environment variables, such as KUEUEUI_OIDC_CLIENT_SECRET.
secret: ""

# An existing ConfigMap with private CAs in PEM form, for the OIDC provider, Redis and PostgreSQL.
# It is mounted at /etc/kueueui/ca/ca.crt, and the public CAs stay trusted.
caBundle:
  configMap: ""
  key: ca.crt

# Whether to omit runAsUser and fsGroup, which OpenShift assigns from the namespace's range. null detects it.
openshift: null

web:
  replicas: 1
  resources:
    requests: {cpu: 250m, memory: 512Mi}
    limits: {memory: 2Gi}

# With no workers, one pod does everything and keeps SQLite on a volume.
# With some, `secret` must hold DATABASE_URL, REDIS_URL and KUEUEUI_SECRET_KEY.
worker:
  replicas: 0
  resources:
    requests: {cpu: 250m, memory: 512Mi}
    limits: {memory: 2Gi}

beat:
  resources:
    requests: {cpu: 10m, memory: 128Mi}
    limits: {memory: 512Mi}

# SQLite's volume. It must be block storage, since SQLite's locks do not work over NFS.
volume:
  size: 10Gi
  storageClass: ""

# For the Prometheus Operator. `labels` must match what your Prometheus selects.
serviceMonitor:
  enabled: false
  labels: {}
  interval: 30s
  # An existing Secret whose key `token` may list Workloads in all namespaces. By default, the chart creates one.
  tokenSecret: ""

prometheusRule:
  enabled: false
  labels: {}

# A ConfigMap for Grafana's dashboard sidecar.
grafanaDashboard:
  enabled: false
  labels: {} # default: grafana_dashboard: "1"
  namespace: "" # default: the release's

nodeSelector: {}
tolerations: []
