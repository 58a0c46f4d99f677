# For `promtool test rules`: each alert is quiet just before its threshold, and fires just after.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'taskward_collections_stuck', values: 0x4 1x30}
    alert_rule_test:
      - {alertname: TaskwardCollectionStuck, eval_time: 14m}
      - alertname: TaskwardCollectionStuck
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "An ended allocation's directory cannot be removed. `taskward gc` names it."
  - interval: 1m
    input_series:
      - {series: 'taskward_oldest_wait_seconds{reason="setup"}', values: 0+60x10}
      - {series: 'taskward_oldest_wait_seconds{reason="sibling"}', values: 0+600x10}
    alert_rule_test:
      - {alertname: TaskwardWaitingOnItself, eval_time: 3m}
      - alertname: TaskwardWaitingOnItself
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, reason: setup}
            exp_annotations:
              summary: "A task has waited over 2 minutes for the node itself. Check its disks, and `taskward why`."
  - interval: 1m
    input_series:
      - {series: 'taskward_oldest_wait_seconds{reason="predecessor"}', values: 0+60x10}
    alert_rule_test:
      - {alertname: TaskwardBlockedOnPrevious, eval_time: 5m}
      - alertname: TaskwardBlockedOnPrevious
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, reason: predecessor}
            exp_annotations:
              summary: "An allocation has waited over 5 minutes for its predecessor to end. See `taskward why`."
  - interval: 1m
    input_series:
      - {series: 'taskward_port_collisions_total{kind="held"}', values: 0x4 1x30}
      - {series: 'taskward_port_collisions_total{kind="attempted"}', values: 0+1x30}
    alert_rule_test:
      - {alertname: TaskwardPortCollision, eval_time: 4m}
      - alertname: TaskwardPortCollision
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, kind: held}
            exp_annotations:
              summary: "A task's port was wanted or held by someone else. `taskward ports` names the holder."
  - interval: 1m
    input_series:
      - {series: 'taskward_heartbeat_age_seconds', values: 5 5 5 65+60x10}
    alert_rule_test:
      - {alertname: TaskwardHeartbeatLate, eval_time: 3m}
      - alertname: TaskwardHeartbeatLate
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "No server has taken a heartbeat for a minute, so the node's work will be given up. See the agent's log."
  - interval: 1m
    input_series:
      - {series: 'up', values: 1x4 0x30}
      - {series: 'taskward_build_info{version="1"}', values: 1x4 stale}
      - {series: 'up{instance="other"}', values: 0x30}
    alert_rule_test:
      - {alertname: TaskwardAgentDown, eval_time: 6m}
      - alertname: TaskwardAgentDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "The agent does not answer. Its tasks run on, and none is restarted. See `systemctl status taskward`."
  - interval: 1m
    input_series:
      - {series: 'taskward_tasks_unreported', values: 1 0 1 0 1x10}
    alert_rule_test:
      - {alertname: TaskwardStartingButRunning, eval_time: 3m}
      - alertname: TaskwardStartingButRunning
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "A task has processes, and its status has not been `running` for 2 minutes. See `taskward why`."
  - interval: 1m
    input_series:
      - {series: 'taskward_supervisor_connected', values: 1 0 1 0x10}
    alert_rule_test:
      - {alertname: TaskwardSupervisorMissing, eval_time: 2m}
      - alertname: TaskwardSupervisorMissing
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "No supervisor answers, so nothing starts and no exit is reported. See `systemctl status taskward-supervisor`."
  - interval: 1m
    input_series:
      - {series: 'taskward_store_failures_total', values: 0x4 60+60x10}
    alert_rule_test:
      - {alertname: TaskwardStoreFailing, eval_time: 4m}
      - alertname: TaskwardStoreFailing
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "The store cannot be written, so new work waits. Check the data directory's disk."
  - interval: 1m
    input_series:
      - {series: 'taskward_bpf_active', values: 1 0x10}
    alert_rule_test:
      - {alertname: TaskwardBpfOff, eval_time: 5m}
      - alertname: TaskwardBpfOff
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "BPF is off, or partly off. `taskward doctor` says what is lost, and why."
  - interval: 1m
    input_series:
      - {series: 'taskward_log_dropped_bytes_total', values: 0x4 100x10}
    alert_rule_test:
      - {alertname: TaskwardOutputDropped, eval_time: 4m}
      - alertname: TaskwardOutputDropped
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "Output of tasks could not be written. `taskward events` has the cause."
  - interval: 1m
    input_series:
      - {series: 'taskward_oldest_wait_seconds{reason="supply"}', values: 0+60x30}
      - {series: 'taskward_oldest_wait_seconds{reason="restart_delay"}', values: 0+600x30}
    alert_rule_test:
      - {alertname: TaskwardLongOutsideWait, eval_time: 15m}
      - alertname: TaskwardLongOutsideWait
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, reason: supply}
            exp_annotations:
              summary: "A task has waited over 15 minutes for something outside. `taskward why` says what."
  - interval: 1m
    input_series:
      - {series: 'taskward_oldest_wait_seconds{reason="network"}', values: 0+60x10}
    alert_rule_test:
      - {alertname: TaskwardSlowNetwork, eval_time: 5m}
      - {alertname: TaskwardWaitingOnItself, eval_time: 6m}
      - alertname: TaskwardSlowNetwork
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, reason: network}
            exp_annotations:
              summary: "A task has waited over 5 minutes for its group's network. Look for a CNI plugin that hangs."
  - interval: 1m
    input_series:
      - {series: 'taskward_job_failures_total{job_id="web",cause="exit"}', values: 0x14 1 2x40}
      - {series: 'taskward_job_failures_total{job_id="web",cause="signal"}', values: 0x16 1x40}
      - {series: 'taskward_job_failures_total{job_id="new",cause="start"}', values: '_x40 3x16'}
    alert_rule_test:
      - {alertname: TaskwardCrashLoop, eval_time: 16m}
      - {alertname: TaskwardCrashLoop, eval_time: 35m}
      - {alertname: TaskwardCrashLoop, eval_time: 55m}
      - alertname: TaskwardCrashLoop
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: warning, job_id: web}
            exp_annotations:
              summary: "Tasks of this job have failed 3 times in 10 minutes. `taskward why` has the cause."
      - alertname: TaskwardCrashLoop
        eval_time: 41m
        exp_alerts:
          - exp_labels: {severity: warning, job_id: new}
            exp_annotations:
              summary: "Tasks of this job have failed 3 times in 10 minutes. `taskward why` has the cause."
  - interval: 1m
    input_series:
      - {series: 'taskward_job_oom_kills_total{job_id="web"}', values: 0x14 1x40}
      - {series: 'taskward_job_oom_kills_total{job_id="new"}', values: '_x40 1x16'}
    alert_rule_test:
      - {alertname: TaskwardOutOfMemory, eval_time: 14m}
      - {alertname: TaskwardOutOfMemory, eval_time: 35m}
      - {alertname: TaskwardOutOfMemory, eval_time: 55m}
      - alertname: TaskwardOutOfMemory
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job_id: web}
            exp_annotations:
              summary: "The kernel has killed a process of this job for lack of memory. `taskward why` names the victim and the limit."
      - alertname: TaskwardOutOfMemory
        eval_time: 41m
        exp_alerts:
          - exp_labels: {severity: warning, job_id: new}
            exp_annotations:
              summary: "The kernel has killed a process of this job for lack of memory. `taskward why` names the victim and the limit."
  - interval: 1m
    input_series:
      - {series: 'taskward_job_failing_checks{job_id="web"}', values: 0 1 0 1x10}
    alert_rule_test:
      - {alertname: TaskwardCheckFailing, eval_time: 4m}
      - alertname: TaskwardCheckFailing
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, job_id: web}
            exp_annotations:
              summary: "A check of this job has been failing for 2 minutes. `taskward why` has its last result."
  - interval: 1m
    input_series:
      - {series: 'taskward_job_last_success_timestamp_seconds{job_id="backup"}', values: 0 60x3 300x5}
      - {series: 'taskward_job_last_failure_timestamp_seconds{job_id="backup"}', values: 0x2 180x7}
    alert_rule_test:
      - {alertname: TaskwardLaunchFailed, eval_time: 0m}
      - {alertname: TaskwardLaunchFailed, eval_time: 2m}
      - {alertname: TaskwardLaunchFailed, eval_time: 5m}
      - alertname: TaskwardLaunchFailed
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, job_id: backup}
            exp_annotations:
              summary: "The last launch of this periodic or parameterized job has failed. `taskward why` has the cause."
