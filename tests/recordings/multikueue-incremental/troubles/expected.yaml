bad-image:
- blocked
- - [image-pull-failing, east]
behind-dispatched:
- waiting
- - [quota-in-use, east]
busy:
- waiting
- - [quota-in-use, west]
dead-kueue:
- waiting
- - [quota-in-use, east]
held-or-small:
- blocked
- - [cluster-queue-stopped, east]
  - [exceeds-max-quota, west]
jobset:
- blocked
- - [local-queue-missing, east]
  - [local-queue-missing, west]
later-round:
- waiting
- - [awaiting-kueue, west]
manager-class:
- running
- []
moved-in:
- blocked
- - [managed-by-mismatch, null]
  - [admission-check-rejected, null]
moved-out:
- blocked
- - [managed-by-mismatch, null]
no-class:
- blocked
- - [priority-class-missing, east]
no-namespace:
- blocked
- - [worker-namespace-missing, east]
  - [worker-namespace-missing, west]
no-node:
- blocked
- - [pods-unschedulable, east]
preempted:
- running
- []
short:
- finished
- []
too-large:
- blocked
- - [exceeds-max-quota, east]
