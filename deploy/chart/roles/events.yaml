# Warning events on jobs about which Kueue is silent.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kueueui-events
rules:
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
