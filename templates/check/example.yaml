apiVersion: batch/v1
kind: Job
metadata:
  name: example
  namespace: "{{ example_queue.namespace }}"
  labels:
    kueue.x-k8s.io/queue-name: "{{ example_queue.name }}"
spec:
  parallelism: 2
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: main
          image: busybox
          resources:
            requests:
              cpu: 1
              memory: 1Gi
