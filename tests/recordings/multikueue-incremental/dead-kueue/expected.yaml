dead-kueue:
- blocked
- - [kueue-not-running, east]
  - [quota-in-use, east]
no-node:
- running
- []
