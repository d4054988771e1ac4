held-or-small:
- running
- []
jobset:
- blocked
- - [worker-unreachable, west]
later-round:
- blocked
- - [worker-unreachable, west]
one-unreachable:
- waiting
- - [quota-in-use, east]
outage:
- blocked
- - [worker-unreachable, west]
refused:
- blocked
- - [worker-unreachable, west]
