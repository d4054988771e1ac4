rule_files: [../../deploy/alerts.yaml]
tests:
  - name: one alert for a cause, across queues and web processes, once it has lasted
    interval: 1m
    input_series:
      - {series: 'kueueui_mirror_fresh{pod="a"}', values: 1x30}
      - {series: 'kueueui_mirror_fresh{pod="b"}', values: 1x30}
      - {series: 'kueueui_stuck_jobs{pod="a", cause="flavor-missing", state="blocked", cluster_queue="x"}', values: 3x30}
      - {series: 'kueueui_stuck_jobs{pod="b", cause="flavor-missing", state="blocked", cluster_queue="x"}', values: 3x30}
      - {series: 'kueueui_stuck_jobs{pod="a", cause="flavor-missing", state="blocked", cluster_queue="y"}', values: 4x30}
      - {series: 'kueueui_oldest_cause_seconds{cause="flavor-missing", state="blocked"}', values: 0+60x30}
      - {series: 'kueueui_stuck_jobs{cause="quota-in-use", state="waiting"}', values: 900x30}
      - {series: 'kueueui_oldest_cause_seconds{cause="quota-in-use", state="waiting"}', values: 9000x30}
      - {series: 'kueueui_stuck_jobs{cause="deactivated", state="blocked"}', values: 1x30}
      - {series: 'kueueui_oldest_cause_seconds{cause="deactivated", state="blocked"}', values: 9000x30}
    alert_rule_test:
      - {eval_time: 14m, alertname: KueueJobsBlocked}
      - eval_time: 16m
        alertname: KueueJobsBlocked
        exp_alerts:
          - exp_labels: {severity: warning, cause: flavor-missing}
            exp_annotations:
              summary: "Jobs blocked by flavor-missing: 7"
              description: They will not start until someone acts. See /jobs/?first_cause=flavor-missing.
    promql_expr_test:
      - {eval_time: 30m, expr: count(ALERTS), exp_samples: [{value: 1}]}

  - name: a stream of new jobs is no alarm, but one that is left waiting is
    interval: 1m
    input_series:
      - {series: kueueui_mirror_fresh, values: 1x60}
      - {series: 'kueueui_oldest_cause_seconds{cause="awaiting-kueue", state="waiting"}', values: 2x60}
      - {series: 'kueueui_oldest_cause_seconds{cause="unknown", state="waiting"}', values: 2x29 0+60x30}
    alert_rule_test:
      - {eval_time: 44m, alertname: KueueJobsNotStarting}
      - eval_time: 55m
        alertname: KueueJobsNotStarting
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A job has been stuck for an unknown reason for 25m 0s
              description: See /jobs/?first_cause=unknown, and Kueue's log.

  - name: a preemption loop is one alert, however many queues and web processes report it
    interval: 1m
    input_series:
      - {series: kueueui_mirror_fresh, values: 1x10}
      - {series: 'kueueui_preemption_loop{cluster_queue="ads", instance="a"}', values: 1x10}
      - {series: 'kueueui_preemption_loop{cluster_queue="ads", instance="b"}', values: 1x10}
      - {series: 'kueueui_preemption_loop{cluster_queue="vision", instance="a"}', values: 1x10}
    alert_rule_test:
      - {eval_time: 3m, alertname: KueuePreemptionLoop}
      - eval_time: 6m
        alertname: KueuePreemptionLoop
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "ClusterQueues whose jobs keep preempting each other: 2"
              description: Their work is lost at each round. The home page names the queues.

  - name: a stopped Kueue is one critical alert
    interval: 1m
    input_series:
      - {series: kueueui_mirror_fresh, values: 1x30}
      - {series: 'kueueui_stuck_jobs{cause="kueue-not-running", state="blocked", cluster_queue="x"}', values: 2x30}
      - {series: 'kueueui_oldest_cause_seconds{cause="kueue-not-running", state="blocked"}', values: 0+60x30}
    promql_expr_test:
      - eval_time: 30m
        expr: ALERTS
        exp_samples: [{labels: 'ALERTS{alertname="KueueNotRunning", alertstate="firing", severity="critical"}', value: 1}]

  - name: stale data silences what was concluded from it
    interval: 1m
    input_series:
      - {series: kueueui_mirror_fresh, values: 0x30}
      - {series: 'kueueui_mirror_failing{kind="Job"}', values: 1x30}
      - {series: 'kueueui_stuck_jobs{cause="flavor-missing", state="blocked"}', values: 3x30}
      - {series: 'kueueui_oldest_cause_seconds{cause="flavor-missing", state="blocked"}', values: 9000x30}
    promql_expr_test:
      - &only-stale
        eval_time: 30m
        expr: ALERTS
        exp_samples: [{labels: 'ALERTS{alertname="KueueuiStale", alertstate="firing", severity="warning"}', value: 1}]

  - name: a dashboard that stops answering is noticed
    interval: 1m
    input_series:
      - {series: kueueui_mirror_fresh, values: 1x5}
    promql_expr_test: [*only-stale]

  - name: kinds that were never readable are one alert
    interval: 1m
    input_series:
      - {series: kueueui_mirror_fresh, values: 1x30}
      - {series: 'kueueui_mirror_failing{kind="Node"}', values: 1x30}
      - {series: 'kueueui_mirror_failing{kind="Event"}', values: 1x30}
      - {series: 'kueueui_mirror_failing{kind="Job"}', values: 0x30}
    alert_rule_test:
      - eval_time: 20m
        alertname: KueueuiCannotRead
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "Kinds that kueueui cannot read: 2"
              description: Some verdicts are incomplete. /status/ has each error, and the RBAC rule that would fix it.

  - name: a failing destination is an alert only while it has messages
    interval: 1m
    input_series:
      - {series: 'kueueui_notifications_failing{destination="ops"}', values: 1x30}
      - {series: 'kueueui_notifications_queued{destination="ops"}', values: 2x30}
      - {series: 'kueueui_notifications_failing{destination="idle"}', values: 1x30}
      - {series: 'kueueui_notifications_queued{destination="idle"}', values: 0x30}
    alert_rule_test:
      - eval_time: 20m
        alertname: KueueuiCannotNotify
        exp_alerts:
          - exp_labels: {severity: warning, destination: ops}
            exp_annotations:
              summary: "kueueui cannot send notifications: ops"
              description: They are retried for a day. /status/ has the error.
