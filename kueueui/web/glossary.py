"""Tooltip definitions of Kueue's terms, for users who only submit jobs."""

GLOSSARY = {
    "Workload": "Kueue's record of a job. Kueue makes it by itself, and it is what waits in the queue.",
    "LocalQueue": "The queue in your namespace that a job names in its label. It leads to a ClusterQueue.",
    "ClusterQueue": "Where jobs wait and share quota. An admin sets it up, often for several namespaces.",
    "cohort": "A group of ClusterQueues that lend each other the quota that they are not using.",
    "flavor": "A kind of hardware or capacity, such as one GPU model or spot nodes. Each has quota of its own.",
    "quota": "How much CPU, memory or GPU the jobs of a ClusterQueue may hold at once.",
    "nominal quota": "The quota that belongs to a queue, before it borrows or lends.",
    "free": "What the queue could give a job now, including what it could borrow.",
    "maximum": "What the queue could give a job if nothing else ran, including what it could borrow.",
    "borrowing": "Using idle quota of another queue in the cohort. Its owner may take it back.",
    "lending": "Letting other queues of the cohort use quota that is idle.",
    "fair share": "What a queue borrows of its most borrowed resource, in thousandths of what its cohort can lend, "
    "divided by its weight. The smallest share is admitted first, and the largest is preempted first.",
    "admission": "Kueue's decision to let a job start: it has quota and has passed its checks.",
    "admission check": "A test that a job must pass after it gets quota, such as new nodes being ready.",
    "preemption": "Evicting a running job to make room for another. The preempted job is queued again.",
    "eviction": "Kueue stopping a job and taking its quota back.",
    "priority": "Jobs with a higher number go ahead in the queue, and may be allowed to preempt lower ones.",
    "WorkloadPriorityClass": "A priority that only Kueue uses, named in the label kueue.x-k8s.io/priority-class.",
    "PriorityClass": "A Kubernetes priority, named in the pod's priorityClassName. Kueue uses it if there is no other.",
    "StrictFIFO": "Jobs start strictly in order, so one that does not fit holds up all behind it.",
    "BestEffortFIFO": "Jobs start in order, but one that fits may pass one that does not.",
    "GPU-hours": "The GPUs that each pending job asks for, times the hours since it was submitted.",
    "CPU-hours": "The CPUs that each pending job asks for, times the hours since it was submitted.",
}
