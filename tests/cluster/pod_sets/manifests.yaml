# At least one job of each supported kind, with the defaults and overrides that decide its pod sets.
# Each job gets the queue label when it is loaded.
apiVersion: v1
kind: List
items:
  - apiVersion: batch/v1
    kind: Job
    metadata:
      name: job
      annotations: {kueue.x-k8s.io/job-min-parallelism: "2"}
    spec:
      parallelism: 5
      completions: 3
      template: &full
        metadata:
          annotations: {kueue.x-k8s.io/podset-preferred-topology: example.com/rack}
        spec:
          restartPolicy: Never
          nodeSelector: {example.com/pool: general}
          tolerations: [{key: example.com/spot, operator: Exists}]
          initContainers:
            - {name: proxy, image: proxy, restartPolicy: Always, resources: {requests: {cpu: 100m}}}
          containers:
            - &gpu
              name: main
              image: runner
              resources: {requests: {cpu: "2", memory: 1Gi}, limits: {nvidia.com/gpu: 1}}
  - apiVersion: v1
    kind: Pod
    metadata: {name: pod}
    spec: &small-spec
      containers:
        - {name: main, image: runner, resources: {requests: {cpu: 500m}}}
  - apiVersion: apps/v1
    kind: Deployment
    metadata: {name: deployment}
    spec:
      selector: {matchLabels: {app: deployment}}
      template: {metadata: {labels: {app: deployment}}, spec: *small-spec}
  - apiVersion: apps/v1
    kind: StatefulSet
    metadata: {name: stateful-set}
    spec:
      replicas: 3
      selector: {matchLabels: {app: stateful-set}}
      template: {metadata: {labels: {app: stateful-set}}, spec: *small-spec}
  - apiVersion: batch/v1
    kind: CronJob
    metadata: {name: cron-job}
    spec:
      schedule: "* * * * *"
      jobTemplate:
        spec: {parallelism: 2, template: *full}
  - apiVersion: leaderworkerset.x-k8s.io/v1
    kind: LeaderWorkerSet
    metadata: {name: lws-with-leader}
    spec:
      leaderWorkerTemplate:
        size: 3
        leaderTemplate: &small {spec: *small-spec}
        workerTemplate: &large {spec: {containers: [*gpu]}}
  - apiVersion: leaderworkerset.x-k8s.io/v1
    kind: LeaderWorkerSet
    metadata: {name: lws-defaults}
    spec:
      leaderWorkerTemplate: {workerTemplate: *small}
  - apiVersion: jobset.x-k8s.io/v1alpha2
    kind: JobSet
    metadata: {name: job-set}
    spec: &job-set
      replicatedJobs:
        - {name: driver, template: {spec: {template: *small}}}
        - {name: workers, replicas: 2, template: {spec: {parallelism: 4, completions: 3, template: *large}}}
  - apiVersion: kubeflow.org/v2beta1
    kind: MPIJob
    metadata: {name: mpi}
    spec:
      mpiReplicaSpecs: {Worker: &workers {replicas: 3, template: *large}, Launcher: &one {template: *small}}
  - apiVersion: kubeflow.org/v1
    kind: PyTorchJob
    metadata: {name: pytorch}
    spec: &pytorch
      pytorchReplicaSpecs: {Worker: *workers, Master: *one}
  - apiVersion: kubeflow.org/v1
    kind: TFJob
    metadata: {name: tensorflow}
    spec:
      tfReplicaSpecs: {Evaluator: *one, Worker: *workers, PS: {replicas: 2, template: *small}, Chief: *one}
  - apiVersion: kubeflow.org/v1
    kind: XGBoostJob
    metadata: {name: xgboost}
    spec:
      xgbReplicaSpecs: {Master: *one, Worker: *workers}
  - apiVersion: kubeflow.org/v1
    kind: PaddleJob
    metadata: {name: paddle}
    spec:
      paddleReplicaSpecs: {Master: *one, Worker: *workers}
  - apiVersion: kubeflow.org/v1
    kind: JAXJob
    metadata: {name: jax}
    spec:
      jaxReplicaSpecs: {Worker: *workers}
  - apiVersion: ray.io/v1
    kind: RayCluster
    metadata: {name: ray-cluster}
    spec: &ray
      headGroupSpec: {rayStartParams: {}, template: *small}
      workerGroupSpecs:
        - {groupName: Hosts, rayStartParams: {}, replicas: 2, numOfHosts: 2, template: *large}
        - {groupName: unset, rayStartParams: {}, maxReplicas: 4, template: *large}
  - apiVersion: ray.io/v1
    kind: RayCluster
    metadata:
      name: ray-autoscaled
      annotations: {kueue.x-k8s.io/elastic-job: "true", ray.io/ft-enabled: "true"}
    spec: {<<: *ray, enableInTreeAutoscaling: true}
  - apiVersion: ray.io/v1
    kind: RayJob
    metadata: {name: ray-job}
    spec: {entrypoint: run, shutdownAfterJobFinishes: true, rayClusterSpec: *ray}
  - apiVersion: ray.io/v1
    kind: RayJob
    metadata: {name: ray-job-sidecar}
    spec: {entrypoint: run, shutdownAfterJobFinishes: true, submissionMode: SidecarMode, rayClusterSpec: *ray}
  - apiVersion: ray.io/v1
    kind: RayService
    metadata: {name: ray-service}
    spec: {rayClusterConfig: *ray}
  - apiVersion: workload.codeflare.dev/v1beta2
    kind: AppWrapper
    metadata: {name: wrapper-inferred}
    spec:
      components:
        - template: {apiVersion: v1, kind: ConfigMap, metadata: {name: wrapped-settings}}
        - template: {apiVersion: v1, kind: Pod, metadata: {name: wrapped-pod}, spec: *small-spec}
        - template:
            apiVersion: batch/v1
            kind: Job
            metadata: {name: wrapped-job}
            spec: {parallelism: 3, completions: 2, template: *full}
        - template: {apiVersion: jobset.x-k8s.io/v1alpha2, kind: JobSet, metadata: {name: wrapped-set}, spec: *job-set}
  - apiVersion: workload.codeflare.dev/v1beta2
    kind: AppWrapper
    metadata: {name: wrapper-frameworks}
    spec:
      components:
        - template: {apiVersion: ray.io/v1, kind: RayCluster, metadata: {name: wrapped-ray}, spec: *ray}
        - template: {apiVersion: kubeflow.org/v1, kind: PyTorchJob, metadata: {name: wrapped-torch}, spec: *pytorch}
        - podSets:
            - {path: template.spec.mpiReplicaSpecs.Worker.template, replicas: 3}
            - {path: template.spec.mpiReplicaSpecs.Launcher.template}
          template:
            apiVersion: kubeflow.org/v2beta1
            kind: MPIJob
            metadata: {name: wrapped-mpi}
            spec:
              mpiReplicaSpecs: {Launcher: *one, Worker: *workers}
  - apiVersion: sparkoperator.k8s.io/v1beta2
    kind: SparkApplication
    metadata: {name: spark}
    spec:
      type: Python
      mode: cluster
      image: spark
      sparkVersion: 4.0.0
      mainApplicationFile: local:///main.py
      driver: {cores: 4, coreRequest: 500m, memory: 512m, memoryOverhead: 1g}
      executor:
        instances: 2
        coreLimit: "2"
        memory: 2g
        gpu: {name: nvidia.com/gpu, quantity: 1}
        nodeSelector: {example.com/pool: general}
        sidecars: [{name: proxy, image: proxy, resources: {requests: {cpu: 100m}}}]
  - apiVersion: trainer.kubeflow.org/v1alpha1
    kind: ClusterTrainingRuntime
    metadata: {name: torch}
    spec:
      mlPolicy: {numNodes: 2, torch: {}}
      template:
        spec:
          replicatedJobs:
            - name: dataset-initializer
              template:
                metadata:
                  labels: {trainer.kubeflow.org/trainjob-ancestor-step: dataset-initializer}
                spec:
                  template:
                    spec:
                      containers: [{name: dataset-initializer, image: loader, resources: {requests: {cpu: 200m}}}]
            - name: node
              template:
                metadata: &trainer-step
                  labels: {trainer.kubeflow.org/trainjob-ancestor-step: trainer}
                spec: &node-job
                  template:
                    spec:
                      nodeSelector: {example.com/pool: general}
                      containers: [{name: node, image: runner, resources: {requests: {cpu: "1", memory: 1Gi}}}]
  - apiVersion: trainer.kubeflow.org/v1alpha1
    kind: TrainingRuntime
    metadata: {name: mpi}
    spec:
      mlPolicy: {numNodes: 1, mpi: {runLauncherAsNode: true}}
      template:
        spec:
          replicatedJobs:
            - {name: launcher, template: {metadata: *trainer-step, spec: *node-job}}
            - {name: node, template: {spec: *node-job}}
  - apiVersion: trainer.kubeflow.org/v1alpha1
    kind: TrainJob
    metadata: {name: train-defaults}
    spec:
      runtimeRef: {name: torch}
  - apiVersion: trainer.kubeflow.org/v1alpha1
    kind: TrainJob
    metadata: {name: train-overrides}
    spec:
      runtimeRef: {name: torch}
      trainer: &overrides
        numNodes: 4
        resourcesPerNode: {requests: {cpu: "3"}, limits: {nvidia.com/gpu: 2}}
      runtimePatches:
        - manager: example.com/user
          trainingRuntimeSpec:
            template:
              spec:
                replicatedJobs:
                  - name: node
                    template:
                      spec:
                        template:
                          metadata:
                            annotations: {kueue.x-k8s.io/podset-required-topology: example.com/rack}
                          spec:
                            nodeSelector: {example.com/rack: a}
                            tolerations: [{key: example.com/spot, operator: Exists}]
  - apiVersion: trainer.kubeflow.org/v1alpha1
    kind: TrainJob
    metadata: {name: train-mpi}
    spec:
      runtimeRef: {name: mpi, kind: TrainingRuntime}
      trainer: *overrides
