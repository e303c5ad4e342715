# Run with: promtool test rules alerts_test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      # Both take a step a second. Rank 0 has 2,400 steps left after 10 minutes, and rank 1 8,400.
      - {series: 'streamprof_step{rank="0",device="cuda:0"}', values: 0+60x20}
      - {series: 'streamprof_step{rank="1",device="cuda:1"}', values: 0+60x20}
      - {series: 'streamprof_steps_to_oom{rank="0",device="cuda:0"}', values: 3000-60x20}
      - {series: 'streamprof_steps_to_oom{rank="1",device="cuda:1"}', values: 9000-60x20}
      - {series: 'streamprof_status{status="silent"}', values: 0x11 1x9}
    alert_rule_test:
      - alertname: LeakFillsDevice
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: page, rank: "0", device: "cuda:0"}
            exp_annotations: {summary: "A leak will fill cuda:0 within an hour."}
      - alertname: JobSilent
        eval_time: 10m
        exp_alerts: []
      - alertname: JobSilent
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: page, status: silent}
            exp_annotations: {summary: "The job, or one of its ranks, has stopped writing."}
