bad-image:
- running
- []
behind-dispatched:
- running
- []
busy:
- running
- []
held-or-small:
- running
- []
jobset:
- blocked
- - [pods-unschedulable, west]
moved-in:
- running
- []
moved-out:
- running
- []
no-class:
- running
- []
no-namespace:
- running
- []
no-node:
- running
- []
preempted:
- waiting
- - [quota-in-use, west]
too-large:
- running
- []
