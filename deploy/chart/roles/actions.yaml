# The console's actions. The plain verbs are for the operator, and for the status writes of a reactivation.
# The others are constrained impersonation (Kubernetes 1.36), which covers only the requests that are listed here.
# The verb `impersonate` is absent on purpose: without resourceNames, it is equivalent to cluster-admin.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kueueui-actions
rules:
  - apiGroups: [authentication.k8s.io]
    resources: ["*"] # users, groups, serviceaccounts, uids and every key of userextras
    verbs: ["impersonate:user-info", "impersonate:serviceaccount"]
  - apiGroups: [authentication.k8s.io]
    resources: [selfsubjectreviews]
    verbs: ["impersonate-on:user-info:create", "impersonate-on:serviceaccount:create"]
  - apiGroups: [kueue.x-k8s.io]
    resources: [localqueues, workloadpriorityclasses]
    verbs: &create [create, "impersonate-on:user-info:create", "impersonate-on:serviceaccount:create"]
  - apiGroups: [scheduling.k8s.io]
    resources: [priorityclasses]
    verbs: *create
  - apiGroups: [kueue.x-k8s.io]
    resources: [clusterqueues, localqueues, workloads, workloads/status]
    verbs: &patch [patch, "impersonate-on:user-info:patch", "impersonate-on:serviceaccount:patch"]
  # To change a job's queue or class, and to make Kueue look at it again.
  - apiGroups: [""]
    resources: [pods]
    verbs: *patch
  - apiGroups: [batch]
    resources: [jobs]
    verbs: *patch
  - apiGroups: [jobset.x-k8s.io]
    resources: [jobsets]
    verbs: *patch
  - apiGroups: [kubeflow.org]
    resources: [jaxjobs, mpijobs, paddlejobs, pytorchjobs, tfjobs, xgboostjobs]
    verbs: *patch
  - apiGroups: [ray.io]
    resources: [rayclusters, rayjobs, rayservices]
    verbs: *patch
  - apiGroups: [sparkoperator.k8s.io]
    resources: [sparkapplications]
    verbs: *patch
  - apiGroups: [trainer.kubeflow.org]
    resources: [trainjobs]
    verbs: *patch
  - apiGroups: [workload.codeflare.dev]
    resources: [appwrappers]
    verbs: *patch
