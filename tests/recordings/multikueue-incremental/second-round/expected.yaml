jobset:
- running
- []
later-round:
- running
- []
