# Prometheus rules. Each fires once for a cause, however many jobs, queues and scraped web processes show it.
# deploy/alerts.yaml and the chart's copy must be equal. A symbolic link would break downloads and Windows checkouts.
groups:
  - name: kueueui
    rules:
      # A deactivated job was stopped deliberately, by its owner or an admin.
      - alert: KueueJobsBlocked
        expr: |
          sum by (cause) (
            max by (cause, cluster_queue) (kueueui_stuck_jobs{state="blocked", cause!~"kueue-not-running|deactivated"})
          )
          and on (cause) max by (cause) (kueueui_oldest_cause_seconds{state="blocked"}) > 15 * 60
          and on () max(kueueui_mirror_fresh) == 1
        labels:
          severity: warning
        annotations:
          summary: "Jobs blocked by {{ $labels.cause }}: {{ $value }}"
          description: "They will not start until someone acts. See /jobs/?first_cause={{ $labels.cause }}."

      # A harmless wait becomes `unknown` when its timeout expires.
      - alert: KueueJobsNotStarting
        expr: |
          max(kueueui_oldest_cause_seconds{cause="unknown", state="waiting"}) > 15 * 60
          and on () max(kueueui_mirror_fresh) == 1
        labels:
          severity: warning
        annotations:
          summary: "A job has been stuck for an unknown reason for {{ $value | humanizeDuration }}"
          description: See /jobs/?first_cause=unknown, and Kueue's log.

      - alert: KueuePreemptionLoop
        expr: count(max by (cluster_queue) (kueueui_preemption_loop) == 1) and on () max(kueueui_mirror_fresh) == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "ClusterQueues whose jobs keep preempting each other: {{ $value }}"
          description: Their work is lost at each round. The home page names the queues.

      - alert: KueueNotRunning
        expr: |
          sum(max by (state, cluster_queue) (kueueui_stuck_jobs{cause="kueue-not-running"}))
          and on () max(kueueui_mirror_fresh) == 1
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "Kueue has stopped renewing its Lease. Jobs blocked: {{ $value }}"
          description: Look at Kueue's controller manager.

      - alert: KueueuiCannotRead
        expr: count(max by (kind) (kueueui_mirror_failing) == 1) and on () max(kueueui_mirror_fresh) == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Kinds that kueueui cannot read: {{ $value }}"
          description: Some verdicts are incomplete. /status/ has each error, and the RBAC rule that would fix it.

      - alert: KueueuiCannotNotify
        expr: max by (destination) (kueueui_notifications_failing) == 1 and max by (destination) (kueueui_notifications_queued) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "kueueui cannot send notifications: {{ $labels.destination }}"
          description: They are retried for a day. /status/ has the error.

      - alert: KueueuiStale
        expr: max(kueueui_mirror_fresh) == 0 or absent(kueueui_mirror_fresh)
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: kueueui is down or its data is stale
          description: The alerts about jobs are silent until this is fixed. See /status/.
